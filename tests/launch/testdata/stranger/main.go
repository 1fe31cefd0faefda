// Command stranger holds the TCP ports that its arguments name, and never answers.
package main

import (
	"fmt"
	"log"
	"net"
	"os"
	"runtime"
	"time"
)

func main() {
	var listeners []net.Listener
	for _, port := range os.Args[1:] {
		listener, err := net.Listen("tcp", ":"+port)
		if err != nil {
			log.Fatal(err)
		}
		listeners = append(listeners, listener)
	}
	fmt.Println("listening")
	time.Sleep(time.Hour)
	runtime.KeepAlive(listeners)
}
