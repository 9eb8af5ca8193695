"""`rafters gate`: whether one commit is slower than another. docs/tracking.md gives the rule."""
