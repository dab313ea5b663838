"""The adjusted gap: its nuisance fit, its moment equation, and their uses."""
