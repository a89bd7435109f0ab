"""What must work while Python cannot run: Linux facilities, skipped where they are missing."""
