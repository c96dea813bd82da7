// The nodes that rearrange elements, with constant arguments where possible.

#include "Emitter.h"

#include "headwater/Interpreter/Elements.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::exporter;

bool exporter::movesElements(ShapeRef shape, AxesRef permutation) {
  Axes order(permutation);
  llvm::erase_if(order, [&](int64_t axis) { return shape[axis] == 1; });
  return !llvm::is_sorted(order);
}

Axes exporter::getPermutation(AxesRef from, AxesRef to) {
  return llvm::map_to_vector<4>(to, [&](int64_t label) -> int64_t {
    return llvm::find(from, label) - from.begin();
  });
}

/// The axes of extent 1 that `longer` has and `shorter` lacks, if they differ
/// in nothing else.
static std::optional<Axes> getExtraAxes(ShapeRef longer, ShapeRef shorter) {
  Axes extra;
  for (auto [axis, extent] : llvm::enumerate(longer)) {
    if (!shorter.empty() && shorter.front() == extent)
      shorter = shorter.drop_front();
    else if (extent == 1)
      extra.push_back(axis);
    else
      return std::nullopt;
  }
  return shorter.empty() ? std::optional(extra) : std::nullopt;
}

Wire Emitter::addReshape(const Wire &stored, ShapeRef shape) {
  // In Reshape's shape, 0 copies the input's extent, and one -1 takes what is
  // left, which is ambiguous if any other extent is 0.
  Shape target(shape);
  Axes open, mayBeZero;
  for (auto [axis, extent] : llvm::enumerate(shape)) {
    if (!isNeverZero(extent))
      mayBeZero.push_back(axis);
    if (extent.isConstant() && extent != 0)
      continue;
    if (axis < stored.shape.size() && stored.shape[axis] == extent)
      target[axis] = 0;
    else
      open.push_back(axis);
  }
  bool isAmbiguous = llvm::any_of(
      mayBeZero, [&](int64_t axis) { return llvm::is_contained(open, axis); });
  if (isAmbiguous && mayBeZero.size() > 1) {
    require(14, "a Reshape to axes that may be empty");
    return add("Reshape", {stored, extents(shape)}, shape, {{"allowzero", 1}});
  }
  if (isAmbiguous)
    target[mayBeZero.front()] = -1;
  else if (mayBeZero.empty() && !open.empty())
    target[open.back()] = -1;
  return add("Reshape", {stored, extents(target)}, shape);
}

Wire Emitter::store(const Wire &wire) {
  if (!wire || ShapeRef(wire.shape) == network.getStoredShape(wire))
    return wire;
  auto lengths = getConstants(wire.shape);
  if (const Tensor *constant = network.getConstant(wire);
      constant && lengths &&
      product(wire.shape) == constant->getNumElements()) {
    Tensor copy(wire.dtype, ArrayRef(*lengths).vec());
    llvm::copy(constant->getBytes(), copy.getBytes().data());
    return network.addConstant(copy);
  }
  Wire stored = wire.reshape(network.getStoredShape(wire));
  if (std::optional<Axes> axes = getExtraAxes(wire.shape, stored.shape))
    return addWithAxes("Unsqueeze", stored, *axes, 13, wire.shape);
  if (std::optional<Axes> axes = getExtraAxes(stored.shape, wire.shape))
    return addWithAxes("Squeeze", stored, *axes, 13, wire.shape);
  return addReshape(stored, wire.shape);
}

Wire Emitter::expand(const Wire &input, ShapeRef shape) {
  Shape needed(shape);
  for (auto [target, extent] :
       llvm::zip(llvm::reverse(needed), llvm::reverse(input.shape)))
    if (target == extent)
      target = 1;
  if (product(needed) == 1)
    return input.reshape(shape);
  // onnxruntime fills faster than it expands.
  if (const Tensor *constant = network.getConstant(input);
      constant && constant->getNumElements() == 1 && opset >= 9 &&
      input.dtype != DType::BF16) {
    Setting value("value", AxesRef());
    value.proto.set_type(onnx::AttributeProto::TENSOR);
    onnx::TensorProto &tensor = *value.proto.mutable_t();
    tensor.set_data_type(static_cast<int>(input.dtype));
    tensor.add_dims(1);
    tensor.set_raw_data(constant->getBytes().data(),
                        constant->getBytes().size());
    return addWithOutputs("ConstantOfShape", extents(shape),
                          Wire{-1, input.dtype, Shape(shape)}, value)[0];
  }
  // It repeats single elements slowly, as in upsampling, and transposes fast.
  constexpr int64_t fewCopies = 4;
  if (Extent count = product(input.shape);
      product(needed) == needed.back() && count.estimate() > 1000 &&
      isProvablyAtMost(needed.back(), fewCopies))
    return transpose(expand(input.reshape({1, count}), {needed.back(), count}),
                     {1, 0})
        .reshape(shape);
  return add("Expand", {input, extents(needed)}, shape);
}

Wire Emitter::transpose(const Wire &input, AxesRef permutation) {
  Shape shape = graph::select(input.shape, permutation);
  if (!movesElements(input.shape, permutation))
    return input.reshape(shape);
  return add("Transpose", input, shape, {{"perm", permutation}});
}

Wire Emitter::concat(ArrayRef<Wire> inputs, int64_t axis) {
  if (inputs.size() == 1)
    return inputs.front();
  Shape shape = inputs.front().shape;
  for (const Wire &input : inputs.drop_front())
    shape[axis] += input.shape[axis];
  return add("Concat", inputs, shape, {{"axis", axis}});
}

Wire Emitter::slice(const Wire &input, ShapeRef starts, ShapeRef sizes,
                    AxesRef steps) {
  Shape begins, ends;
  Axes axes, strides;
  for (auto [axis, length] : llvm::enumerate(input.shape)) {
    int64_t step = steps.empty() || sizes[axis] == 1 ? 1 : steps[axis];
    if (starts[axis] == 0 && sizes[axis] == length && step == 1)
      continue;
    // An empty slice may start anywhere, and ONNX counts a negative position
    // from the end.
    Extent begin = starts[axis];
    if (!isNeverZero(sizes[axis]) && sizes[axis] != length)
      begin = graph::max(begin, 0);
    Extent end = begin + sizes[axis] * step;
    auto preferConstant = [&](Extent position) {
      Extent back = position - length;
      bool isBetter =
          !position.isConstant() && back.isConstant() && back.getOffset() < 0;
      return isBetter ? back : position;
    };
    if (step > 0)
      end = isProvablyAtMost(length, end) && !end.isConstant()
                ? INT64_MAX
                : preferConstant(end);
    else if (isProvablyLess(end, 0))
      end = INT64_MIN + 16;
    else if (!isProvablyAtMost(0, end))
      end = graph::min(end - length, graph::min(begin - length, -1));
    axes.push_back(axis);
    begins.push_back(preferConstant(begin));
    ends.push_back(end);
    strides.push_back(step);
  }
  if (axes.empty())
    return input;

  bool hasSteps = llvm::any_of(strides, [](int64_t step) { return step != 1; });
  if (opset < 10 && !hasSteps && getConstants(begins) && getConstants(ends))
    return add("Slice", input, sizes,
               {{"starts", *getConstants(begins)},
                {"ends", *getConstants(ends)},
                {"axes", axes}});
  require(10, "a Slice with steps or computed bounds");
  return add("Slice",
             {input, extents(begins), extents(ends), integers(axes),
              hasSteps ? integers(strides) : Wire()},
             sizes);
}

/// Puts `step - 1` fills between the elements along `axis`.
Wire Emitter::spreadOut(const Wire &input, int64_t axis, int64_t step,
                        const Wire &fill) {
  // onnxruntime pads a last axis slowly, so then the new one starts out first.
  bool isLast = axis + 1 == input.getRank();
  int64_t place = isLast ? 0 : axis + 1;
  Shape split = input.shape, merged = input.shape;
  split.insert(split.begin() + place, 1);
  Wire column = input.reshape(split);
  split[place] = step;
  merged[axis] *= step;
  Axes order = graph::getAxes(std::ssize(split), place);
  order.insert(order.begin() + axis + 1, place);
  Wire spread =
      transpose(pad(column, split, Shape(split.size(), 0), fill), order)
          .reshape(merged);
  merged[axis] = graph::max(merged[axis] - (step - 1), 0);
  return slice(spread, Shape(merged.size(), 0), merged);
}

Wire Emitter::pad(const Wire &input, ShapeRef shape, ShapeRef starts,
                  const Wire &fill, AxesRef steps) {
  Wire dense = input;
  Shape pads(starts);
  for (auto [axis, step] : llvm::enumerate(steps)) {
    Extent length = input.shape[axis];
    if (length == 1)
      continue;
    if (step < 0) {
      Shape from(shape.size(), 0);
      Axes directions(shape.size(), 1);
      from[axis] = length - 1;
      directions[axis] = -1;
      dense = slice(dense, from, dense.shape, directions);
      pads[axis] += (length - 1) * step;
    }
    if (std::abs(step) > 1)
      dense = spreadOut(dense, axis, std::abs(step), fill);
  }
  for (auto [axis, length] : llvm::enumerate(shape)) {
    Extent room = length - dense.shape[axis];
    // An empty window may start anywhere, but a negative pad would cut.
    if (!graph::isProvablyAtMost(1, input.shape[axis]))
      pads[axis] = graph::max(graph::min(pads[axis], room), 0);
    pads.push_back(room - pads[axis]);
  }
  if (llvm::all_of(pads, [](Extent amount) { return amount == 0; }))
    return dense;

  if (const Tensor *constant = network.getConstant(fill);
      opset < 11 && constant && getConstants(pads) && input.dtype == DType::F32)
    return add("Pad", dense, shape,
               {{"pads", *getConstants(pads)},
                Setting::real("value", readDoubles(*constant)[0])});
  require(11, "a Pad of this type or by a computed amount");
  return add("Pad", {dense, extents(pads), fill.reshape({})}, shape);
}
