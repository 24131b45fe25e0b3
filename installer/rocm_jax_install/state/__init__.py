"""What a prefix keeps: generations, the store and the lock."""
