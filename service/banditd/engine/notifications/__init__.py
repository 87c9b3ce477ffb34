"""Queue notifications with the changes that cause them, and deliver them."""
