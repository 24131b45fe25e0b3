int standin_numa(void), hsa_init(void), amd_comgr_get_version(void);

int hipInit(unsigned flags) { return flags + standin_numa() + hsa_init() + amd_comgr_get_version(); }
