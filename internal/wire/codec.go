// Package wire holds the control messages that trainers and daemons exchange, and their encoding.
package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"
)

const (
	// Version changes whenever a message, a frame or the shared-memory layout does.
	Version = 8
	// MaxMessage bounds one encoded control message.
	MaxMessage = 4 << 20

	maxDepth = 16
	// maxValues bounds what a message can make the decoder allocate: a one-byte value may become a struct.
	maxValues = 1 << 20
)

// Marshal encodes a control message.
func Marshal(message any) ([]byte, error) {
	var encoded bytes.Buffer
	encoder := msgpack.NewEncoder(&encoded)
	encoder.UseCompactInts(true)
	encoder.SetOmitEmpty(true)
	if err := encoder.Encode(message); err != nil {
		return nil, err
	}
	if err := CheckSize(encoded.Len()); err != nil {
		return nil, err
	}
	return encoded.Bytes(), nil
}

// CheckSize refuses the length of an encoded message if it exceeds MaxMessage.
func CheckSize(length int) error {
	if length > MaxMessage {
		return fmt.Errorf("a control message of %d bytes exceeds the limit of %d", length, MaxMessage)
	}
	return nil
}

// Unmarshal decodes untrusted bytes. The decoder believes declared lengths and recurses without
// limit, so the shape is checked first.
func Unmarshal(encoded []byte, message any) error {
	reader := bytes.NewReader(encoded)
	budget := maxValues
	err := checkShape(msgpack.NewDecoder(reader), reader, maxDepth, &budget)
	if err == nil {
		err = msgpack.Unmarshal(encoded, message)
	}
	if err != nil {
		return fmt.Errorf("malformed control message: %w", err)
	}
	return nil
}

func checkShape(decoder *msgpack.Decoder, rest *bytes.Reader, depth int, budget *int) error {
	*budget--
	if depth == 0 || *budget < 0 {
		return errors.New("too deep or too many values")
	}
	code, err := decoder.PeekCode()
	if err != nil {
		return err
	}
	var children int
	switch {
	case msgpcode.IsFixedArray(code), code == msgpcode.Array16, code == msgpcode.Array32:
		children, err = decoder.DecodeArrayLen()
	case msgpcode.IsFixedMap(code), code == msgpcode.Map16, code == msgpcode.Map32:
		children, err = decoder.DecodeMapLen()
		children *= 2
	case msgpcode.IsString(code), msgpcode.IsBin(code):
		return skipBytes(decoder, rest)
	case msgpcode.IsExt(code):
		return errors.New("unexpected extension type")
	default:
		return decoder.Skip()
	}
	for ; err == nil && children > 0; children-- {
		err = checkShape(decoder, rest, depth-1, budget)
	}
	return err
}

func skipBytes(decoder *msgpack.Decoder, rest *bytes.Reader) error {
	length, err := decoder.DecodeBytesLen()
	if err != nil {
		return err
	}
	if length > rest.Len() {
		return io.ErrUnexpectedEOF
	}
	_, err = rest.Seek(int64(length), io.SeekCurrent)
	return err
}

// Frame encodes a message behind its length, ready for one write to a stream.
func Frame(message any) ([]byte, error) {
	encoded, err := Marshal(message)
	if err != nil {
		return nil, err
	}
	return AppendSized(nil, encoded), nil
}

// ReadFrame reads one message that Frame encoded, and not a byte more.
func ReadFrame(stream io.Reader, message any) error {
	encoded, err := ReadSized(stream)
	if err != nil {
		return err
	}
	return Unmarshal(encoded, message)
}

// AppendSized appends some bytes behind their length.
func AppendSized(buffer, data []byte) []byte {
	return append(binary.LittleEndian.AppendUint32(buffer, uint32(len(data))), data...)
}

// ReadSized reads what AppendSized has appended.
func ReadSized(stream io.Reader) ([]byte, error) {
	var length uint32
	if err := binary.Read(stream, binary.LittleEndian, &length); err != nil {
		return nil, err
	}
	if err := CheckSize(int(length)); err != nil {
		return nil, err
	}
	// The buffer grows with what arrives, so a length alone costs nothing.
	data, err := io.ReadAll(io.LimitReader(stream, int64(length)))
	if err == nil && len(data) < int(length) {
		err = io.ErrUnexpectedEOF
	}
	return data, err
}
