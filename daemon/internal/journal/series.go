package journal

import (
	"iter"
	"slices"
	"time"
)

const firstPeriod = time.Second

// Series has a weighted mean for each period since the job began. When they become too many, the period doubles.
type Series struct {
	Doublings uint8     `msgpack:"doublings"`
	Sums      []float32 `msgpack:"sums"`
	Weights   []float32 `msgpack:"weights"`
}

func (s *Series) period() time.Duration { return firstPeriod << min(s.Doublings, 32) }

// Add keeps the series within some points.
func (s *Series) Add(at time.Duration, sum, weight float32, most int) {
	length := min(len(s.Sums), len(s.Weights)) // it may have come from another node
	s.Sums, s.Weights = s.Sums[:length], s.Weights[:length]
	for max(at, 0)/s.period() >= time.Duration(most) {
		s.Doublings, s.Sums, s.Weights = s.Doublings+1, halve(s.Sums), halve(s.Weights)
	}
	index := int(max(at, 0) / s.period())
	for len(s.Sums) <= index {
		s.Sums, s.Weights = append(s.Sums, 0), append(s.Weights, 0)
	}
	s.Sums[index], s.Weights[index] = s.Sums[index]+sum, s.Weights[index]+weight
}

func halve(values []float32) []float32 {
	halved := make([]float32, (len(values)+1)/2)
	for i, value := range values {
		halved[i/2] += value
	}
	return halved
}

// Means yields the middle of each period that has a mean, and that mean.
func (s *Series) Means() iter.Seq2[time.Duration, float64] {
	return func(yield func(time.Duration, float64) bool) {
		for i := range min(len(s.Sums), len(s.Weights)) {
			if s.Weights[i] > 0 && !yield(time.Duration(i)*s.period()+s.period()/2, float64(s.Sums[i]/s.Weights[i])) {
				return
			}
		}
	}
}

func (s *Series) clone() Series {
	return Series{s.Doublings, slices.Clone(s.Sums), slices.Clone(s.Weights)}
}
