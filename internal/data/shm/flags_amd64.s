#include "textflag.h"

TEXT ·relax(SB), NOSPLIT, $0
	PAUSE
	RET

TEXT ·Own(SB), NOSPLIT, $0-24
	MOVQ memory_base+0(FP), AX
	MOVQ memory_len+8(FP), CX
line:
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08 // PREFETCHW (AX)
	ADDQ $64, AX
	SUBQ $64, CX
	JG line
	RET

TEXT ·Share(SB), NOSPLIT, $0-24
	MOVQ memory_base+0(FP), AX
	MOVQ memory_len+8(FP), CX
line:
	BYTE $0x0f; BYTE $0x1c; BYTE $0x00 // CLDEMOTE (AX)
	ADDQ $64, AX
	SUBQ $64, CX
	JG line
	RET
