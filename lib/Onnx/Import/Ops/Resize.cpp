// Resize and Upsample, as one interpolation after another along single axes.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

namespace {
/// How one axis is resized.
struct Scaling {
  int64_t axis;
  Extent from, to;
  /// If the node gives a scale, `to` is `from` times it, rounded.
  std::optional<double> scale;
  /// The region of interest, as fractions of the axis.
  double start = 0, end = 1;
};

class Resizer {
public:
  explicit Resizer(Node &n);

  Array resize(Array x, const Scaling &scaling);

private:
  Array getCoordinates(const Scaling &scaling, Type type);
  Array takeNearest(Array x, const Scaling &scaling, Array coordinates);
  Array interpolate(Array x, const Scaling &scaling, Array coordinates);

  Node &n;
  GraphBuilder &b;
  StringRef mode, transform, rounding;
};
} // namespace

Array onnx_import::getCubicWeight(Array distance, double coefficient) {
  double a = coefficient;
  Array d = abs(distance);
  return where(less(d, 1), ((a + 2) * d - (a + 3)) * d * d + 1,
               where(less(d, 2), ((d - 5) * d + 8) * d * a - 4 * a, 0));
}

Resizer::Resizer(Node &n)
    : n(n), b(n.b),
      mode(n.getChoice("mode", {"nearest", "linear", "bilinear", "cubic"})),
      transform(n.opset < 11
                    ? "asymmetric"
                    : n.getChoice("coordinate_transformation_mode",
                                  {"half_pixel", "half_pixel_symmetric",
                                   "pytorch_half_pixel", "align_corners",
                                   "asymmetric", "tf_half_pixel_for_nn",
                                   "tf_crop_and_resize"})),
      rounding(n.opset < 11 ? "floor"
                            : n.getChoice("nearest_mode", {"round_prefer_floor",
                                                           "round_prefer_ceil",
                                                           "floor", "ceil"})) {}

/// Where each element of the result lies in the input.
Array Resizer::getCoordinates(const Scaling &scaling, Type type) {
  Array i = b.cast(b.iota(scaling.to), type);
  Array from = spread(scaling.from, i), to = spread(scaling.to, i);
  auto unscale = [&](Array x) {
    return scaling.scale ? x / *scaling.scale : x * from / to;
  };
  if (transform == "asymmetric")
    return unscale(i);
  if (transform == "tf_half_pixel_for_nn")
    return unscale(i + 0.5);
  Array isSingle = equal(to, 1), gaps = where(isSingle, 1, to - 1);
  if (transform == "align_corners")
    return i * (from - 1) / gaps;
  if (transform == "tf_crop_and_resize") {
    Array offset = where(isSingle, (from - 1) / 2, i * (from - 1) / gaps);
    return (from - 1) * scaling.start + offset * (scaling.end - scaling.start);
  }
  Array centered = unscale(i + 0.5) - 0.5;
  if (transform == "pytorch_half_pixel")
    return where(isSingle, 0, centered);
  if (transform == "half_pixel_symmetric")
    return (from - unscale(to)) / 2 + centered;
  return centered;
}

static Array clampIndex(Array coordinates, Extent length) {
  GraphBuilder &b = coordinates.getBuilder();
  return clamp(b.cast(coordinates, b.getI64Type()), b.extent(0),
               b.extent(length - 1));
}

Array Resizer::takeNearest(Array x, const Scaling &scaling, Array coordinates) {
  // A whole factor often just repeats each element.
  std::optional<Extent> factor = exactDiv(scaling.to, scaling.from);
  bool repeats =
      transform == "asymmetric"
          ? rounding == "floor"
          : transform.ends_with("half_pixel") && rounding.starts_with("round");
  if (repeats && factor && factor->isConstant() &&
      (!scaling.scale ||
       *scaling.scale == static_cast<double>(factor->getOffset()))) {
    Shape shape(shapeOf(x)), repeated = shape;
    repeated.insert(repeated.begin() + scaling.axis + 1, *factor);
    shape[scaling.axis] = scaling.to;
    return b.reshape(b.unreduce(x, repeated, scaling.axis + 1), shape);
  }
  if (rounding.starts_with("round"))
    coordinates = coordinates + (rounding == "round_prefer_ceil" ? 0.5 : -0.5);
  // Opset 10 rounds up where it shrinks.
  bool isUp = rounding == "ceil" || rounding == "round_prefer_floor" ||
              (n.opset < 11 && scaling.scale < 1.0);
  Array rounded = isUp ? b.make<CeilOp>(coordinates) : floor(coordinates);
  return b.take(x, clampIndex(rounded, scaling.from), scaling.axis);
}

Array Resizer::interpolate(Array x, const Scaling &scaling, Array coordinates) {
  // Antialiasing stretches the filter over all that an output stands for.
  double squeeze = 1;
  if (n.getFlag("antialias"))
    squeeze = std::min(
        1.0, scaling.scale
                 ? *scaling.scale
                 : static_cast<double>(
                       std::max<int64_t>(n.fix(scaling.to, "a size"), 1)) /
                       static_cast<double>(n.fix(scaling.from, "a size")));
  auto reach = static_cast<int64_t>(std::min(
      std::ceil((mode == "cubic" ? 2 : 1) / squeeze), double{INT32_MAX}));
  Shape taps = {scaling.to, 2 * reach};
  Array center = b.broadcast(coordinates, taps, 0);
  Array position =
      floor(center) + castLike(b.iota(taps, 1) - b.extent(reach - 1), center);
  Array distance = (position - center) * squeeze;
  Array weights =
      mode == "cubic"
          ? getCubicWeight(distance, n.getFloat("cubic_coeff_a", -0.75))
          : max(1 - abs(distance), 0);
  if (n.getFlag("exclude_outside"))
    weights = where(isInRange(b.cast(position, b.getI64Type()), scaling.from),
                    weights, 0);
  if (n.getFlag("exclude_outside") || squeeze < 1)
    weights = weights / b.unreduce(b.sum(weights, 1), taps, 1);

  int64_t axis = scaling.axis;
  Array samples = b.take(x, clampIndex(position, scaling.from), axis);
  return b.sum(samples *
                   b.broadcast(weights, shapeOf(samples), {axis, axis + 1}),
               axis + 1);
}

Array Resizer::resize(Array x, const Scaling &scaling) {
  if (scaling.from == scaling.to && scaling.scale.value_or(1) == 1 &&
      scaling.start == 0 && scaling.end == 1)
    return x;
  bool isNearest = mode == "nearest";
  Array coordinates = getCoordinates(
      scaling, isNearest ? b.getF32Type() : elementTypeOf(widen(x)));
  Array y = isNearest ? takeNearest(x, scaling, coordinates)
                      : interpolate(widen(x), scaling, coordinates);
  if (transform != "tf_crop_and_resize")
    return y;
  Array isOutside = less(coordinates, 0) |
                    less(spread(scaling.from - 1, coordinates), coordinates);
  return where(b.broadcast(isOutside, shapeOf(y), scaling.axis),
               n.getFloat("extrapolation_value", 0), y);
}

/// floor(length * scale), where the product is a float32.
static Extent scaleLength(Extent length, double scale) {
  if (!(scale > 0 && scale < INT32_MAX))
    reject("a scale is {0}, but must be positive", scale);
  if (std::optional<int64_t> known = length.getConstant())
    return static_cast<int64_t>(
        std::min(static_cast<float>(*known) * static_cast<float>(scale),
                 static_cast<float>(2 * Extent::kMaxSymbol)));
  // The scale stands for the simplest fraction that rounds to it.
  auto getNumerator = [&](double denominator) {
    return std::round(scale * denominator);
  };
  double denominator = 1;
  while (denominator < 4096 &&
         static_cast<float>(getNumerator(denominator) / denominator) != scale)
    ++denominator;
  if (denominator == 4096)
    denominator = 1 << 24;
  return floorDiv(length * static_cast<int64_t>(getNumerator(denominator)),
                  static_cast<int64_t>(denominator));
}

/// An input that is empty counts as absent.
static bool isGiven(Node &n, int64_t index) {
  return n.has(index) && typeOf(n.input(index)).getNumElements() != 0;
}

static SmallVector<double> getSettings(Node &n, int64_t index, size_t count,
                                       StringRef name) {
  n.markBuffer(index);
  std::optional<SmallVector<double>> values =
      n.has(name) ? n.getFloats(name) : n.getNumbers(n.input(index));
  if (!values)
    unsupported("`{0}` must be known before it runs", name);
  if (values->size() != count)
    reject("`{0}` has {1} values, but must have {2}", name, values->size(),
           count);
  return *values;
}

/// Scales all axes alike, as far as the sizes allow or demand.
static void keepAspectRatio(Node &n, MutableArrayRef<Scaling> scalings,
                            bool notLarger) {
  SmallVector<double> lengths, ratios;
  for (const Scaling &scaling : scalings) {
    lengths.push_back(static_cast<double>(n.fix(scaling.from, "a size")));
    ratios.push_back(static_cast<double>(n.fix(scaling.to, "a size")) /
                     lengths.back());
  }
  double scale =
      notLarger ? *llvm::min_element(ratios) : *llvm::max_element(ratios);
  for (auto [scaling, length] : llvm::zip(scalings, lengths)) {
    scaling.scale = scale;
    scaling.to = std::llround(scale * length);
  }
}

static Array importResize(Node &n) {
  n.keepWhole();
  Array input = n.inputOfRankAtLeast(0, 1);
  SmallVector<Scaling> scalings;
  Axes axes = normalizeAxes(n.getInts("axes"), rankOf(input));
  for (int64_t axis : axes.empty() ? getAxes(rankOf(input)) : axes)
    scalings.push_back({.axis = axis, .from = shapeOf(input)[axis]});

  if (isGiven(n, 3)) {
    Shape sizes = n.getExtents(3);
    if (sizes.size() != scalings.size())
      reject("it has {0} sizes for {1} axes", sizes.size(), scalings.size());
    for (auto [scaling, size] : llvm::zip(scalings, sizes)) {
      if (scaling.from == 0 && size != 0)
        reject("axis {0} is empty, and cannot be resized", scaling.axis);
      scaling.to = size;
    }
    StringRef policy = n.getChoice("keep_aspect_ratio_policy",
                                   {"stretch", "not_larger", "not_smaller"});
    if (policy != "stretch")
      keepAspectRatio(n, scalings, policy == "not_larger");
  } else {
    for (auto [scaling, scale] :
         llvm::zip(scalings, getSettings(n, n.opset < 11 ? 1 : 2,
                                         scalings.size(), "scales"))) {
      scaling.scale = scale;
      scaling.to = scaleLength(scaling.from, scale);
    }
  }
  if (n.has("coordinate_transformation_mode") &&
      n.getString("coordinate_transformation_mode") == "tf_crop_and_resize") {
    SmallVector<double> region = getSettings(n, 1, 2 * scalings.size(), "roi");
    for (auto [i, scaling] : llvm::enumerate(scalings)) {
      scaling.start = region[i];
      scaling.end = region[i + scalings.size()];
    }
  }

  Resizer resizer(n);
  Array x = input;
  for (const Scaling &scaling : scalings)
    x = resizer.resize(x, scaling);
  return castLike(x, input);
}

void onnx_import::addResizeRules(RuleTable &table) {
  for (StringRef name : {"Resize", "Upsample"})
    table.add(name, importResize).note("Needs known scales, or else sizes");
}
