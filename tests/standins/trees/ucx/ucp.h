const char *ucp_get_version_string(void);
