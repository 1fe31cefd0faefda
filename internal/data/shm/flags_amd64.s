#include "textflag.h"

TEXT ·relax(SB), NOSPLIT, $0
	PAUSE
	RET

TEXT ·Prefetch(SB), NOSPLIT, $0-8
	MOVQ flag+0(FP), AX
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08 // PREFETCHW (AX)
	RET
