"""The state, actions and messages of each panel, independent of Qt."""
