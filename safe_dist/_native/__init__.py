"""These facilities work while Python cannot run. Most need Linux, and are skipped elsewhere."""
