// An HTTP service on loopback, with in-process clients that load it until it is killed.
package main

import (
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"sort"
)

type item struct {
	Name, Digest string
}

func serveCatalogue(w http.ResponseWriter, r *http.Request) {
	items := make([]item, 50)
	for i := range items {
		name := fmt.Sprint(r.URL.Query().Get("page"), "-", i)
		items[i] = item{name, fmt.Sprintf("%x", sha256.Sum256([]byte(name)))}
	}
	sort.Slice(items, func(a, b int) bool { return items[a].Digest < items[b].Digest })
	w.Header().Set("Content-Encoding", "gzip")
	compressor := gzip.NewWriter(w)
	exitOnError(json.NewEncoder(compressor).Encode(items))
	exitOnError(compressor.Close())
}

func runClient(address net.Addr) {
	client := http.Client{Transport: &http.Transport{}}
	for page := 0; ; page++ {
		response, err := client.Get(fmt.Sprintf("http://%s/?page=%d", address, page))
		exitOnError(err)
		body, err := io.ReadAll(response.Body)
		exitOnError(err)
		exitOnError(response.Body.Close())
		exitOnError(json.Unmarshal(body, new([]item)))
	}
}

func exitOnError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	exitOnError(err)
	for i := 0; i < 8; i++ {
		go runClient(listener.Addr())
	}
	exitOnError(http.Serve(listener, http.HandlerFunc(serveCatalogue)))
}
