#include <stdio.h>

#include "ucp.h"

int main(void) { return printf("# Library version: %s\n", ucp_get_version_string()) < 0; }
