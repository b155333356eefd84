// This example streams an answer over gRPC.
package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

func main() {
	if err := ask("What is the capital of Japan?"); err != nil {
		log.Fatal(err)
	}
}

func ask(question string) error {
	address := cmp.Or(os.Getenv("BATON_GRPC"), "127.0.0.1:9000")
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+os.Getenv("BATON_API_KEY"))
	stream, err := batonv1.NewInferenceServiceClient(conn).ChatStream(ctx, &batonv1.ChatRequest{
		Messages:   []*batonv1.ChatMessage{{Role: "user", Content: question}},
		Parameters: &batonv1.Parameters{Temperature: new(0.0)},
	})
	if err != nil {
		return err
	}
	for {
		event, err := stream.Recv()
		if err != nil {
			return err
		}
		fmt.Print(event.GetDelta().GetText())
		if finish := event.GetFinish(); finish.GetLast() {
			fmt.Printf("\nTTFT: %.0f ms\n", finish.GetRecord().GetTtftMs())
			return nil
		}
	}
}
