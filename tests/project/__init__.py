"""What holds of the project as a whole: its interface, its manual and its notebooks."""
