// Asks a Chiasm gateway about a picture, and prints the answer as it streams.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	chiasm "example/chiasm/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
)

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: ask HOST:PORT PICTURE QUESTION")
	}
	picture, err := os.ReadFile(os.Args[2])
	check(err)
	connection, err := grpc.Dial(os.Args[1], grpc.WithInsecure())
	check(err)
	defer connection.Close()

	// The deadline reaches the engine, which stops the work when it passes.
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	if key := os.Getenv("CHIASM_API_KEY"); key != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
	}
	image := &chiasm.ChatImage{Source: &chiasm.ChatImage_Data{Data: picture}}
	stream, err := chiasm.NewChatServiceClient(connection).Chat(ctx, &chiasm.ChatRequest{
		Messages: []*chiasm.ChatMessage{{Role: "user", Content: []*chiasm.Part{
			{Kind: &chiasm.Part_Image{Image: image}},
			{Kind: &chiasm.Part_Text{Text: os.Args[3]}},
		}}},
		MaxTokens:   64,
		Temperature: proto.Float64(0),
	})
	check(err)
	for {
		response, err := stream.Recv()
		if err == io.EOF {
			break
		}
		check(err)
		fmt.Print(response.Text)
	}
	fmt.Println()
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
