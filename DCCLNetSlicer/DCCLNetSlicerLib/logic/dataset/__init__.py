"""Operations on the case table."""
