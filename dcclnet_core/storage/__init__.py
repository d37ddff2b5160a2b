"""On-disk layouts, stored records and their migrations."""
