// Float functions with PyTorch's results where GLSL's differ or are left to the driver.

// A compiler may assume that no value is NaN or infinite, so these look at the bits.
bool is_nan(float x) {
  return (floatBitsToUint(x) & 0x7fffffffu) > 0x7f800000u;
}

bool is_inf(float x) {
  return (floatBitsToUint(x) & 0x7fffffffu) == 0x7f800000u;
}

float maximum(float a, float b) {
  return is_nan(a) ? a : is_nan(b) ? b : max(a, b);
}

float minimum(float a, float b) {
  return is_nan(a) ? a : is_nan(b) ? b : min(a, b);
}

// Never exponentiates a positive number, so nothing overflows.
float sigmoid(float x) {
  float small = exp(-abs(x));
  return is_nan(x) ? x : (x >= 0.0 ? 1.0 : small) / (1.0 + small);
}

// Rounds to even, keeping `bits` of the 23 bits of the fraction.
float round_fraction(float x, int bits) {
  uint word = floatBitsToUint(x);
  int dropped = 23 - bits;
  uint rounded = word + (1u << (dropped - 1)) - 1u + ((word >> dropped) & 1u);
  return is_nan(x) ? x : uintBitsToFloat(rounded >> dropped << dropped);
}

float round_bfloat16(float x) {
  return round_fraction(x, 7);
}

// packHalf2x16 may round in any direction.
float round_float16(float x) {
  const float SUBNORMAL_STEPS = 16777216.0;
  float rounded = abs(x) < 6.103515625e-5 ? roundEven(x * SUBNORMAL_STEPS) / SUBNORMAL_STEPS : round_fraction(x, 10);
  bool overflows = !is_nan(x) && abs(rounded) > 65504.0;
  return overflows ? uintBitsToFloat((floatBitsToUint(x) & 0x80000000u) | 0x7f800000u) : rounded;
}
