"""Write an adapter in the formats that servers take, and score what was written."""
