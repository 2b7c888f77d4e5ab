"""Dynamic tables, whose ids are keys of any value. A key holds a row only for a time."""
