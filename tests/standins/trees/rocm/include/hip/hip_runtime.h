int hipInit(unsigned flags);

static const char built_against[] __attribute__((used)) = "@VERSION@";
