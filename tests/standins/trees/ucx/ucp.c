const char *ucp_get_version_string(void) { return "1.18.0"; }
