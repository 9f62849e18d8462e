"""Plain values and declarations. Nothing here touches a database."""
