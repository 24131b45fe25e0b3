int hsa_init(void) { return 0; }
