// Command collector runs the OpenTelemetry Collector's OTLP receiver for the tests.
//
// It takes the receiver's configuration as JSON, prints "ready" once it listens, and appends each
// decoded request to OUTPUT as one line of OTLP JSON. It exits at EOF on standard input.
//
// REFUSALS is a JSON list of gRPC error statuses to return for the first requests.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer/xconsumer"
	"go.opentelemetry.io/collector/pdata/pprofile"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	"go.opentelemetry.io/collector/receiver/receivertest"
	"go.opentelemetry.io/collector/receiver/xreceiver"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
)

type refusal struct {
	Code    codes.Code
	Message string
	RetryMS *time.Duration `json:"retry_ms"`
	SleepMS time.Duration  `json:"sleep_ms"`
}

func (r refusal) makeError() error {
	time.Sleep(r.SleepMS * time.Millisecond)
	response := status.New(r.Code, r.Message)
	if r.RetryMS != nil {
		var err error
		delay := durationpb.New(*r.RetryMS * time.Millisecond)
		response, err = response.WithDetails(&errdetails.RetryInfo{RetryDelay: delay})
		exitOnError(err)
	}
	return response.Err()
}

func parseRefusals(text string) chan refusal {
	var refusals []refusal
	exitOnError(json.Unmarshal([]byte(text), &refusals))
	queue := make(chan refusal, len(refusals))
	for _, r := range refusals {
		queue <- r
	}
	close(queue)
	return queue
}

func exitOnError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: collector CONFIGURATION OUTPUT REFUSALS")
	}
	var settings map[string]any
	exitOnError(json.Unmarshal([]byte(os.Args[1]), &settings))
	factory := otlpreceiver.NewFactory().(xreceiver.Factory)
	config := factory.CreateDefaultConfig()
	exitOnError(confmap.NewFromStringMap(settings).Unmarshal(config))

	output, err := os.OpenFile(os.Args[2], os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	exitOnError(err)
	refusals := parseRefusals(os.Args[3])
	sink, err := xconsumer.NewProfiles(func(_ context.Context, profiles pprofile.Profiles) error {
		if r, ok := <-refusals; ok {
			return r.makeError()
		}
		line, err := (&pprofile.JSONMarshaler{}).MarshalProfiles(profiles)
		if err == nil {
			_, err = output.Write(append(line, '\n'))
		}
		return err
	})
	exitOnError(err)

	ctx := context.Background()
	receiver, err := factory.CreateProfiles(ctx, receivertest.NewNopSettings(factory.Type()), config, sink)
	exitOnError(err)
	exitOnError(receiver.Start(ctx, componenttest.NewNopHost()))
	fmt.Println("ready")
	_, err = io.Copy(io.Discard, os.Stdin)
	exitOnError(err)
}
