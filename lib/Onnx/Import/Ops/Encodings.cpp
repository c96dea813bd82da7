// Ops that encode numbers as other numbers: their bits, packed codes, and
// counts of n-grams.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

namespace {
/// The fields of a float, which the dialect can reach only through arithmetic.
/// Magnitudes are float64s, and bits are i64s without the sign.
class FloatFormat {
public:
  FloatFormat(GraphBuilder &b, FloatType type);

  Array decode(Array bits) const;
  /// Every NaN gives the bits of the usual one.
  Array encode(Array magnitude) const;

private:
  GraphBuilder &b;
  /// The value of the exponent's lowest bit, and the exponent of an infinity.
  int64_t unit, special;
  /// For each exponent, the value of the significand's leading bit.
  Array powers;
};
} // namespace

FloatFormat::FloatFormat(GraphBuilder &b, FloatType type) : b(b) {
  unsigned precision = type.getFPMantissaWidth();
  unit = int64_t{1} << (precision - 1);
  special = (int64_t{1} << (type.getWidth() - precision)) - 1;
  SmallVector<double> values;
  for (int64_t exponent : llvm::seq(special + 1))
    values.push_back(std::ldexp(
        1.0, static_cast<int>(std::max<int64_t>(exponent, 1) - special / 2)));
  powers = b.constant(DenseElementsAttr::get(
      RankedTensorType::get(special + 1, b.getF64Type()), ArrayRef(values)));
}

Array FloatFormat::decode(Array bits) const {
  Array exponent = bits / b.extent(unit),
        fraction = bits - exponent * b.extent(unit);
  Array significand =
      castLike(fraction + min(exponent, 1) * b.extent(unit), powers);
  Array finite =
      significand / static_cast<double>(unit) * b.take(powers, exponent, 0);
  return where(less(exponent, b.extent(special)), finite,
               where(equal(fraction, 0), INFINITY, b.splatLike(NAN, finite)));
}

Array FloatFormat::encode(Array magnitude) const {
  // A binary search for the largest power that fits.
  Array exponent =
      b.splat(0, typeOf(magnitude).withElementType(b.getI64Type()));
  for (int64_t step = (special + 1) / 2; step > 0; step /= 2) {
    Array next = exponent + b.extent(step);
    exponent =
        where(lessOrEqual(b.take(powers, next, 0), magnitude), next, exponent);
  }
  Array isFinite = less(magnitude, INFINITY);
  Array significand =
      where(isFinite, magnitude / b.take(powers, exponent, 0), 0) *
      static_cast<double>(unit);
  Array finite =
      castLike(significand, exponent) + max(exponent - 1, 0) * b.extent(unit);
  return where(isFinite, finite,
               b.extent(special * unit) +
                   castLike(isNaN(magnitude), exponent) * b.extent(unit / 2));
}

static Array importBitCast(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  Array x = n.input(0);
  Type from = elementTypeOf(x), to = n.getType("to");
  unsigned width = std::max(from.getIntOrFloatBitWidth(), 8U);
  if (width != std::max(to.getIntOrFloatBitWidth(), 8U))
    reject("{0} and {1} differ in width", from, to);
  if (from == to)
    return x;
  Type integer = b.getIntegerType(width);
  Array signBit = getLimit(b, integer, /*greatest=*/false);
  if (auto type = dyn_cast<FloatType>(from)) {
    Array wide = b.cast(x, b.getF64Type());
    x = b.cast(FloatFormat(b, type).encode(abs(wide)), integer);
    x = where(less(wide, 0) | less(1 / wide, 0), x | signBit, x);
  }
  if (auto type = dyn_cast<FloatType>(to)) {
    Array bits = b.cast(x, integer);
    x = FloatFormat(b, type).decode(b.cast(bits & ~signBit, b.getI64Type()));
    x = where(less(bits, 0), -x, x);
  }
  return b.cast(x, to);
}

namespace {
/// Each `size` codes are the digits of a number of `width` bits, lowest first.
struct CodeGroup {
  explicit CodeGroup(Node &n);

  int64_t radix, size, width;
  /// The value of each digit's place.
  Array places;
};
} // namespace

CodeGroup::CodeGroup(Node &n) {
  n.keepWhole();
  if (n.has("bits") == (n.has("radix") || n.has("group_size")))
    reject("it must have either `bits`, or `radix` and `group_size`");
  int64_t bits = n.getInt("bits", 1);
  if (bits < 1 || bits > 8)
    reject("`bits` is {0}, but must be from 1 to 8", bits);
  radix = n.has("bits") ? 1 << bits : n.getInt("radix");
  size = n.has("bits") ? 1 : n.getInt("group_size");
  if (radix < 2 || radix > 256 || size < 1)
    reject("it has groups of {0} codes below {1}", size, radix);
  Shape powers;
  int64_t power = 1;
  while (std::ssize(powers) < size) {
    powers.push_back(power);
    if (llvm::MulOverflow(power, radix, power))
      reject("a group of {0} codes below {1} overflows", size, radix);
  }
  width = llvm::Log2_64_Ceil(power);
  places = n.b.extents(powers);
}

/// Cuts the last axis into `count` runs of `length`. Zeros fill the last ones.
static Array cutIntoRuns(Array x, Extent count, int64_t length) {
  GraphBuilder &b = x.getBuilder();
  Shape shape(shapeOf(x));
  x = b.sliceAxis(x, rankOf(x) - 1, 0, min(shape.back(), count * length));
  shape.back() = count * length;
  x = b.pad(x, shape, Shape(shape.size(), 0));
  shape.back() = count;
  shape.push_back(length);
  return b.reshape(x, shape);
}

/// Replaces each i64 by what `getDigits` makes of `count` copies of it.
static Array spellOut(Array x, int64_t count,
                      function_ref<Array(Array)> getDigits) {
  GraphBuilder &b = x.getBuilder();
  Shape shape(shapeOf(x));
  shape.push_back(count);
  Array digits = getDigits(b.unreduce(x, shape, rankOf(x)));
  shape.pop_back();
  shape.back() *= count;
  return b.reshape(digits, shape);
}

/// Reads rows of numbers of `from` bits as `count` numbers of `to` bits.
static Array regroupBits(Array x, int64_t from, int64_t to, Extent count) {
  GraphBuilder &b = x.getBuilder();
  int64_t axis = rankOf(x);
  Array bits = spellOut(x, from, [&](Array copies) {
    return b.binary<ShiftRightOp>(copies, b.iota(shapeOf(copies), axis)) &
           b.splatLike(1, copies);
  });
  bits = cutIntoRuns(bits, count, to);
  return b.sum(b.binary<ShiftLeftOp>(bits, b.iota(shapeOf(bits), axis)), axis);
}

static int64_t getWordBits(Type type) {
  if (!type.isUnsignedInteger(8) && !type.isUnsignedInteger(32))
    reject("its words are of type {0}, but must be uint8 or uint32", type);
  return type.getIntOrFloatBitWidth();
}

static Array importPack(Node &n) {
  CodeGroup group(n);
  Type type =
      n.getType("output_type", n.b.getIntegerType(8, /*isSigned=*/false));
  Array x = n.indices(0);
  int64_t axis = n.getAxis(rankOf(x), -1), last = rankOf(x) - 1;
  Extent groups = ceilDiv(shapeOf(x)[axis], group.size);
  x = cutIntoRuns(moveAxis(x, axis, last), groups, group.size);
  x = n.b.sum(x * alongAxis(n, group.places, x, last + 1), last + 1);
  x = regroupBits(x, group.width, getWordBits(type),
                  ceilDiv(groups * group.width, getWordBits(type)));
  return n.b.cast(moveAxis(x, last, axis), type);
}

static Array importUnpack(Node &n) {
  GraphBuilder &b = n.b;
  CodeGroup group(n);
  int64_t wordBits = getWordBits(elementTypeOf(n.input(0)));
  Array x = n.indices(0);
  int64_t axis = n.getAxis(rankOf(x), -1), last = rankOf(x) - 1;
  Extent count = n.toExtent(b.cast(n.scalar(1), b.getI64Type()));
  Extent groups = ceilDiv(count, group.size);
  n.equate(shapeOf(x)[axis], ceilDiv(groups * group.width, wordBits),
           "the count of words");
  x = regroupBits(moveAxis(x, axis, last), wordBits, group.width, groups);
  x = spellOut(x, group.size, [&](Array copies) {
    Array digits = copies / alongAxis(n, group.places, copies, last + 1);
    return b.binary<RemOp>(digits, b.extent(group.radix));
  });
  return b.cast(moveAxis(b.sliceAxis(x, last, 0, count), last, axis),
                b.getIntegerType(8, /*isSigned=*/false));
}

/// How often each row of `grams` stands in each row of `tokens`, with its
/// tokens `step` apart.
static Array countGrams(Array tokens, Array grams, int64_t step) {
  GraphBuilder &b = tokens.getBuilder();
  Extent size = shapeOf(grams)[1];
  Shape window = {max(shapeOf(tokens)[1] - (size - 1) * step, 0), size};
  Array seen =
      b.take(tokens, b.iota(window, 0) + b.iota(window, 1) * b.extent(step), 1);
  Shape shape = {shapeOf(tokens)[0], window[0], shapeOf(grams)[0], size};
  Array matches =
      equal(b.unreduce(seen, shape, 2), b.broadcastTo(grams, shape));
  return b.sum(b.cast(b.reduce(Reduction::Min, matches, 3), b.getF32Type()), 1);
}

static Array importTfIdf(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  Array input = n.indices(0),
        tokens = rankOf(input) == 1 ? insertAxis(input, 0) : input;
  Array pool = n.list(-1, "pool_int64s"), columns = n.list(-1, "ngram_indexes");
  Axes starts = n.getInts("ngram_counts"), indexes = n.getInts("ngram_indexes");
  starts.push_back(shapeOf(pool)[0].getOffset());
  int64_t maxSkip = n.getInt("max_skip_count");
  if (rankOf(tokens) != 2 || indexes.empty() || !llvm::is_sorted(starts) ||
      starts[0] < 0 || maxSkip < 0 || maxSkip > kMaxTrips / std::ssize(starts))
    reject("its input or its pool of n-grams is malformed");

  SmallVector<Array> parts;
  for (int64_t size : getRange(1, std::ssize(starts))) {
    int64_t length = starts[size] - starts[size - 1];
    Array grams = n.reshape(b.sliceAxis(pool, 0, starts[size - 1], length),
                            {length / size, size});
    Array total = b.splat(
        0, ArrayType::get({shapeOf(tokens)[0], length / size}, b.getF32Type()));
    if (size >= n.getInt("min_gram_length") &&
        size <= n.getInt("max_gram_length"))
      for (int64_t skip : llvm::seq(size == 1 ? 1 : maxSkip + 1))
        total = total + countGrams(tokens, grams, skip + 1);
    parts.push_back(total);
  }
  if (parts.empty())
    reject("`ngram_counts` is empty");
  Shape shape = {shapeOf(tokens)[0], Extent(*llvm::max_element(indexes)) + 1};
  Array y =
      b.scatter(b.splat(0, ArrayType::get(shape, b.getF32Type())),
                concatenate(n, parts, 1), columns, {0, -1}, {1}, Combiner::Add);

  StringRef mode = n.getChoice("mode", {"TF", "IDF", "TFIDF"});
  if (mode == "IDF")
    y = min(y, 1);
  if (mode != "TF" && n.has("weights"))
    y = y * alongAxis(n, getFloatList(n, "weights"), y, 1);
  return rankOf(input) == 1 ? pick(y, 0, 0) : y;
}

void onnx_import::addEncodingRules(RuleTable &table) {
  table.add("BitCast", importBitCast)
      .flat()
      .note("Loses the sign and the payload of a NaN");
  table.add("Pack", importPack).flat();
  table.add("Unpack", importUnpack).flat();
  table.add("TfIdfVectorizer", importTfIdf).flat().note("Of integers");
}
