"""From predictions to tables, pictures, pages and exports."""
