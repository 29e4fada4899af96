// int64 as two words, low first: most phones have no 64-bit integers.

uvec2 to_long(int x) {
  return uvec2(x, x >> 31);
}

uvec2 to_long(bool x) {
  return uvec2(x, 0u);
}

uvec2 long_add(uvec2 a, uvec2 b) {
  uint carry;
  uint low = uaddCarry(a.x, b.x, carry);
  return uvec2(low, a.y + b.y + carry);
}

uvec2 long_subtract(uvec2 a, uvec2 b) {
  uint borrow;
  uint low = usubBorrow(a.x, b.x, borrow);
  return uvec2(low, a.y - b.y - borrow);
}

uvec2 long_negate(uvec2 a) {
  return long_subtract(uvec2(0u), a);
}

uvec2 long_multiply(uvec2 a, uvec2 b) {
  uint high, low;
  umulExtended(a.x, b.x, high, low);
  return uvec2(low, high + a.x * b.y + a.y * b.x);
}

bool long_less(uvec2 a, uvec2 b) {
  return a.y == b.y ? a.x < b.x : int(a.y) < int(b.y);
}

uvec2 long_maximum(uvec2 a, uvec2 b) {
  return long_less(a, b) ? b : a;
}

uvec2 long_minimum(uvec2 a, uvec2 b) {
  return long_less(a, b) ? a : b;
}

// The nearest int.
int long_saturate(uvec2 a) {
  return to_long(int(a.x)) == a ? int(a.x) : (int(a.y) >> 31) ^ 0x7fffffff;
}

// Truncates.
uvec2 to_long(float x) {
  float size = trunc(abs(x));
  float high = floor(size * (1.0 / 4294967296.0));
  uvec2 result = uvec2(uint(size - high * 4294967296.0), uint(high));
  return x < 0.0 ? long_negate(result) : result;
}

float long_to_float(uvec2 a) {
  bool negative = int(a.y) < 0;
  uvec2 size = negative ? long_negate(a) : a;
  float result = float(size.y) * 4294967296.0 + float(size.x);
  return negative ? -result : result;
}
