#include "textflag.h"

TEXT ·LoadFence(SB), NOSPLIT, $0
	DMB $0x9 // ISHLD
	RET

TEXT ·relax(SB), NOSPLIT, $0
	YIELD
	RET
