// Elementwise kernels and row reductions: norms, activations, RoPE, and the two passes of a
// softmax. Layout: contiguous float32 rows of any length. Tile: one vector of 16 floats.
#pragma once

#include "kernels/vector_math.h"

namespace warmline {
namespace {

void add(const float* a, const float* b, int n, float* y) {
  for (int i = 0; i < n; i += kLanes) store(y + i, load(a + i, n - i) + load(b + i, n - i), n - i);
}

void add_scaled(const float* x, float factor, int n, float* y) {
  for (int i = 0; i < n; i += kLanes)
    store(y + i, fma(load(x + i, n - i), splat(factor), load(y + i, n - i)), n - i);
}

void convolve(const float* const* taps, int count, const float* weights, size_t stride, int n,
              float* y) {
  for (int i = 0; i < n; i += kLanes) {
    Floats sum = splat(0.f);
    for (int k = 0; k < count; k++)
      sum = fma(load(taps[k] + i, n - i), load(weights + k * stride + i, n - i), sum);
    store(y + i, sum, n - i);
  }
}

void norm(const float* x, const float* weight, const float* bias, bool centre, float epsilon, int n,
          float* y) {
  Floats mean = splat(0.f), squares = splat(0.f);
  if (centre) {
    for (int i = 0; i < n; i += kLanes) mean = mean + load(x + i, n - i);
    mean = splat(sum_of(mean) / n);
  }
  for (int i = 0; i < n; i += kLanes) {
    const Floats v = keep_first(load(x + i, n - i) - mean, n - i, 0);
    squares = fma(v, v, squares);
  }
  const Floats factor = splat(1 / std::sqrt(sum_of(squares) / n + epsilon));
  for (int i = 0; i < n; i += kLanes) {
    const Floats v = (load(x + i, n - i) - mean) * factor * load(weight + i, n - i);
    store(y + i, bias ? v + load(bias + i, n - i) : v, n - i);
  }
}

INLINE Floats times_sigmoid(Floats x, Floats of) {
  return x / (splat(1.f) + exp2(min(splat(126.f), of * splat(-kLog2E))));
}

// By Abramowitz and Stegun's formula 7.1.28 for erf, which is within 3e-7 and needs no exponential:
// the normal distribution's tail beyond |x| is 1 / series(|x|)^16.
INLINE Floats gelu(Floats x) {
  const Floats z = abs(x);
  Floats series = splat(5.62129966e-06f);
  UNROLL for (float c : {5.1055209e-05f, 3.9686137e-05f, 0.00342273924f, 0.0220769985f,
                         0.052075163f, 1.04427378f}) series = fma(series, z, splat(c));
  UNROLL for (int i = 0; i < 4; i++) series = series * series;
  return max(x, splat(0.f)) - z / series;
}

void activate(Activation kind, const float* x, float inner, float outer, const float* times, int n,
              float* y) {
  const auto apply = [&](auto f) {
    for (int i = 0; i < n; i += kLanes) {
      const Floats v = f(load(x + i, n - i) * splat(inner)) * splat(outer);
      store(y + i, times ? v * load(times + i, n - i) : v, n - i);
    }
  };
  switch (kind) {
    case Activation::none:
      return apply([](Floats v) { return v; });
    case Activation::sigmoid:
      return apply([](Floats v) { return times_sigmoid(splat(1.f), v); });
    case Activation::tanh:
      return apply([](Floats v) { return times_sigmoid(splat(2.f), v + v) - splat(1.f); });
    case Activation::silu:
      return apply([](Floats v) { return times_sigmoid(v, v); });
    case Activation::gelu:
      return apply([](Floats v) { return gelu(v); });
    case Activation::gelu_tanh:  // (1 + tanh u) / 2 is sigmoid(2u)
      return apply([](Floats v) {
        return times_sigmoid(v, v * fma(v * v, splat(.0713548163f), splat(1.59576912f)));
      });
    case Activation::relu2:
      return apply([](Floats v) { return max(splat(0.f), v) * v; });
    case Activation::relu:
      return apply([](Floats v) { return max(splat(0.f), v); });
  }
}

void rope(const float* x, const float* angles, int half, float* y) {
  for (int i = 0; i < half; i += kLanes) {
    const int n = half - i;
    const Floats a = load(x + i, n), b = load(x + half + i, n);
    const Floats cosine = load(angles + i, n), sine = load(angles + half + i, n);
    store(y + i, a * cosine - b * sine, n);
    store(y + half + i, b * cosine + a * sine, n);
  }
}

float peak(const float* x, int n) {
  Floats top = splat(x[0]), faults = splat(0.f);
  for (int i = 0; i < n; i += kLanes) {
    const Floats v = keep_first(load(x + i, n - i), n - i, x[0]);
    top = max(top, v);
    faults = track_faults(faults, v);
  }
  return max_of(top) + sum_of(faults);
}

float exponentiate(const float* x, float peak, float factor, int n, float* y) {
  Floats total = splat(0.f);
  for (int i = 0; i < n; i += kLanes) {
    const Floats exponent = (load(x + i, n - i) - splat(peak)) * splat(factor * kLog2E);
    const Floats v = exp2(keep_first(exponent, n - i, -INFINITY));
    total = total + v;
    store(y + i, v, n - i);
  }
  return sum_of(total);
}

}  // namespace
}  // namespace warmline
