"""Support for other libraries. Each module is imported when one of that library's objects is first met."""
