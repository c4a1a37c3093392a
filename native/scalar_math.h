// Transcendentals from IEEE basic operations alone: libm's last bit varies between machines.
#pragma once

#include <cmath>
#include <utility>

namespace truestep::exact {

// log((1 + s) / (1 - s)), for |s| below 0.18.
inline double log_ratio(double s) {
  double series = 0;
  for (int n = 19; n > 0; n -= 2) series = series * (s * s) + 1.0 / n;
  return 2 * s * series;
}

inline double log(double x) {
  int exponent;
  double fraction = std::frexp(x, &exponent);
  if (fraction < 0.70710678118654752) fraction *= 2, --exponent;
  return exponent * 0.69314718055994531 + log_ratio((fraction - 1) / (fraction + 1));
}

inline double exp(double x) {
  if (!(std::abs(x) < 700)) return x < 0 ? 0 : x * INFINITY;  // which keeps NaN
  const double n = std::floor(x * 1.4426950408889634 + 0.5), r = x - n * 0.69314718055994531;
  double series = 1;
  for (int k = 11; k > 0; --k) series = 1 + series * r * (1.0 / k);
  return std::ldexp(series, static_cast<int>(n));
}

// -log(1 - x), which stays accurate for tiny x.
inline double exponential_quantile(double x) { return x < 0.25 ? log_ratio(x / (2 - x)) : -log(1 - x); }

inline std::pair<double, double> cos_sin(double x) {
  // The first part of pi / 2 has 25 bits, so its product with any likely number of quarters is exact.
  const double quarters = std::floor(x * 0.63661977236758134 + 0.5);
  const double r = x - quarters * 0x1.921fb5p0 - quarters * 1.5893254773528196e-8;
  double cos = 1, sin = 1;
  for (int n = 12; n > 0; n -= 2) {
    cos = 1 - cos * (r * r) * (1.0 / (n * (n - 1)));
    sin = 1 - sin * (r * r) * (1.0 / (n * (n + 1)));
  }
  sin *= r;
  const long long quadrant = static_cast<long long>(quarters);
  if (quadrant & 1) cos = -std::exchange(sin, cos);
  return quadrant & 2 ? std::pair(-cos, -sin) : std::pair(cos, sin);
}

}  // namespace truestep::exact
