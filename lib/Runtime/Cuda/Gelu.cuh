// The gelu and its slope, to the precision of a half.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_GELU_CUH
#define HEADWATER_LIB_RUNTIME_CUDA_GELU_CUH

#include "KernelSupport.cuh"

namespace headwater::cuda {

/// The chance that a standard normal number exceeds `a`, which is not negative.
/// The polynomial is fitted to its logarithm, and falls without end. The error
/// is below 3e-6, and up to 4 it is below 1e-3 of the result.
DEVICE float getNormalTail(float a) {
  float power = -4.5557195e-4F * a + 7.016468e-3F;
  power = power * a - 5.1828522e-2F;
  power = power * a - 0.4597793F;
  power = power * a - 1.1509817F;
  return exp2(power * a - 1);
}

/// The form with tanh is x * sigmoid(kLinear * x + kCubic * x^3).
inline constexpr float kLinear = 1.59576912F, kCubic = kLinear * 0.044715F;

DEVICE float getGelu(float x, bool isExact) {
  if (!isExact) {
    float curve = (x * x * (kCubic / 2) + kLinear / 2) * x;
    asm("tanh.approx.f32 %0, %0;" : "+f"(curve));
    return x / 2 * curve + x / 2;
  }
  float a = __builtin_fabsf(x);
  return __builtin_fmaxf(x, 0) - a * getNormalTail(a);
}

DEVICE float getGeluSlope(float x, bool isExact) {
  if (!isExact) {
    float power = (x * x * (-kCubic * kLog2E) - kLinear * kLog2E) * x;
    float s = __nvvm_rcp_approx_ftz_f(1 + exp2(power));
    float rise = (x * x * (3 * kCubic) + kLinear) * x;
    return (s - s * s) * rise + s;
  }
  constexpr float kLog2RootTwoPi = 1.32574806F;
  float a = __builtin_fabsf(x);
  float density = exp2(x * (-kLog2E / 2) * x - kLog2RootTwoPi);
  float below = getNormalTail(a) - a * density;
  return x < 0 ? below : 1 - below;
}

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_GELU_CUH
