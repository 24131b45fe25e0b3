int hipInit(unsigned flags);
