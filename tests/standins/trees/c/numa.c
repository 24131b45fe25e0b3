int standin_numa(void) { return 0; }
