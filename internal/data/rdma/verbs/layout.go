package verbs

// These mirror infiniband/verbs.h on 64-bit Linux. A test compares each tagged field, and each constant, with the header.
// Structs that only the library allocates end early.

const (
	accessLocalWrite, accessRemoteWrite, accessRelaxedOrdering = 1, 2, 1 << 20

	typeReliable                                 = 2
	stateInit, stateReceiving, stateSending      = 1, 2, 3
	opcodeWrite, opcodeWriteWithImmediate        = 0, 1
	sendSignaled, sendInline                     = 2, 8
	portNeedsGID                                 = 1
	completionOfReceive                          = 128
	hasState, hasAccess, hasPKey, hasPort        = 1, 1 << 3, 1 << 4, 1 << 5
	hasPath, hasMTU, hasTimeout, hasRetries      = 1 << 7, 1 << 8, 1 << 9, 1 << 10
	hasRNRRetries, hasReceivePacket, hasMaxReads = 1 << 11, 1 << 12, 1 << 13
	hasRNRTimer, hasSendPacket, hasMaxPeerReads  = 1 << 15, 1 << 16, 1 << 17
	hasPeerNumber                                = 1 << 20
)

type context struct {
	_           [12]uintptr
	pollCQ      uintptr `c:"ops.poll_cq"`
	requestCQ   uintptr `c:"ops.req_notify_cq"`
	_           [12]uintptr
	postSend    uintptr `c:"ops.post_send"`
	postReceive uintptr `c:"ops.post_recv"`
}

type channel struct {
	_  uintptr
	fd int32 `c:"fd"`
}

type memoryRegion struct {
	_         [9]uint32
	localKey  uint32 `c:"lkey"`
	remoteKey uint32 `c:"rkey"`
}

type queuePairHead struct {
	_      [13]uint32
	number uint32 `c:"qp_num"`
}

type portAttributes struct {
	_     [2]uint32
	mtu   uint32 `c:"active_mtu"`
	_     [11]uint16
	lid   uint16 `c:"lid"`
	_     [11]uint8
	flags uint8 `c:"flags"`
	// Later releases append fields.
	_ [80]byte
}

type initAttributes struct {
	_             uintptr
	sendCQ        uintptr `c:"send_cq"`
	receiveCQ     uintptr `c:"recv_cq"`
	_             uintptr
	sends         uint32 `c:"cap.max_send_wr"`
	receives      uint32 `c:"cap.max_recv_wr"`
	sendPieces    uint32 `c:"cap.max_send_sge"`
	receivePieces uint32 `c:"cap.max_recv_sge"`
	inlineBytes   uint32 `c:"cap.max_inline_data"`
	kind          uint32 `c:"qp_type"`
	_             uint32
}

type attributes struct {
	state         uint32 `c:"qp_state"`
	_             uint32
	mtu           uint32 `c:"path_mtu"`
	_             [2]uint32
	receivePacket uint32 `c:"rq_psn"`
	sendPacket    uint32 `c:"sq_psn"`
	peerNumber    uint32 `c:"dest_qp_num"`
	access        uint32 `c:"qp_access_flags"`
	_             [5]uint32
	peerGID       [16]byte `c:"ah_attr.grh.dgid"`
	_             uint32
	gidIndex      uint8 `c:"ah_attr.grh.sgid_index"`
	hopLimit      uint8 `c:"ah_attr.grh.hop_limit"`
	trafficClass  uint8 `c:"ah_attr.grh.traffic_class"`
	_             uint8
	peerLID       uint16 `c:"ah_attr.dlid"`
	serviceLevel  uint8  `c:"ah_attr.sl"`
	_             [2]uint8
	isGlobal      uint8 `c:"ah_attr.is_global"`
	pathPort      uint8 `c:"ah_attr.port_num"`
	_             [4]uint64
	pkeyIndex     uint16 `c:"pkey_index"`
	_             [6]uint8
	rnrTimer      uint8 `c:"min_rnr_timer"`
	port          uint8 `c:"port_num"`
	timeout       uint8 `c:"timeout"`
	retries       uint8 `c:"retry_cnt"`
	rnrRetries    uint8 `c:"rnr_retry"`
	_             [11]uint8
}

type piece struct {
	address uintptr `c:"addr"`
	length  uint32  `c:"length"`
	key     uint32  `c:"lkey"`
}

type sendRequest struct {
	_         uint64
	next      uintptr `c:"next"`
	pieces    uintptr `c:"sg_list"`
	count     int32   `c:"num_sge"`
	opcode    uint32  `c:"opcode"`
	flags     uint32  `c:"send_flags"`
	immediate uint32  `c:"imm_data"`
	to        uint64  `c:"wr.rdma.remote_addr"`
	remoteKey uint32  `c:"wr.rdma.rkey"`
	_         [9]uint64
}

type receiveRequest struct {
	_    uint64
	next uintptr `c:"next"`
	_    [2]uint64
}

type completion struct {
	_         uint64
	status    uint32 `c:"status"`
	opcode    uint32 `c:"opcode"`
	_         uint32
	bytes     uint32 `c:"byte_len"`
	immediate uint32 `c:"imm_data"`
	_         [5]uint32
}
