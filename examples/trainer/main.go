// Command trainer fits a linear model by data-parallel gradient descent. Each rank draws its own
// examples, and one all-reduce per step keeps all ranks' weights identical.
//
//	go build -o bin/trainer ./examples/trainer
//	bin/ringd run -n 4 -- bin/trainer
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"

	"github.com/ringd/ringd/client"
)

const (
	features     = 32
	batchSize    = 64
	steps        = 200
	learningRate = 0.05
)

func main() {
	if err := train(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func train(ctx context.Context) (err error) {
	comm, err := client.Connect(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, comm.Close()) }()

	random := rand.New(rand.NewPCG(uint64(comm.Rank()), 0))
	weights := make([]float32, features)
	// The loss travels behind the gradient, which saves a call.
	message := make([]float32, features+1)
	gradient, loss := message[:features], &message[features]
	for step := range steps + 1 {
		*loss = backward(gradient, weights, random)
		if err := client.AllReduce(ctx, comm, message, client.Avg); err != nil {
			return err
		}
		for i := range weights {
			weights[i] -= learningRate * gradient[i]
		}
		if comm.Rank() == 0 && step%50 == 0 {
			fmt.Printf("step %3d: loss %.4f\n", step, *loss)
		}
	}
	digest := sha256.Sum256(fmt.Append(nil, weights))
	fmt.Printf("rank %d of %d: weights %x\n", comm.Rank(), comm.Size(), digest[:8])
	return nil
}

// backward draws a batch, sets the gradient of its mean squared error, and returns that error.
func backward(gradient, weights []float32, random *rand.Rand) (loss float32) {
	clear(gradient)
	var input [features]float32
	for range batchSize {
		miss := 0.1 * float32(random.NormFloat64())
		for i := range input {
			input[i] = float32(random.NormFloat64())
			trueWeight := float32(i%5 - 2)
			miss += (weights[i] - trueWeight) * input[i]
		}
		for i := range input {
			gradient[i] += 2 * miss * input[i] / batchSize
		}
		loss += miss * miss / batchSize
	}
	return loss
}
