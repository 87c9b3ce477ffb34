"""Link unit ids into persons, and serve each person one decision."""
