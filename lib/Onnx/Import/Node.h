// An ONNX node as an import rule sees it.

#ifndef HEADWATER_LIB_ONNX_IMPORT_NODE_H
#define HEADWATER_LIB_ONNX_IMPORT_NODE_H

#include "Errors.h"

#include "headwater/Dialect/Graph/Builder.h"

namespace onnx {
class AttributeProto;
class GraphProto;
class NodeProto;
} // namespace onnx

namespace headwater::onnx_import {

class Importer;
struct Scope;

/// A value for each output of a node. One that is not wanted may be null.
using Results = llvm::SmallVector<mlir::Value>;

/// Ops that were built on stand-ins, in order to be copied into a loop. They
/// have no other use, so they go at the end.
struct Trace {
  bool isRandom() const;

  Results arguments, results;
  llvm::SmallVector<mlir::Operation *> ops;
};

/// Every accessor checks what it returns. It rejects a node that is malformed,
/// and leaves opaque one that needs to know what cannot be known yet.
class Node {
public:
  using Array = graph::Array;
  using Axes = graph::Axes;
  using Extent = graph::Extent;
  using Shape = graph::Shape;
  using ShapeRef = llvm::ArrayRef<Extent>;
  using StringRef = llvm::StringRef;

  Node(Importer &importer, const onnx::NodeProto &proto, const Scope &scope,
       int64_t opset);

  graph::GraphBuilder &b;
  /// The version of the node's domain.
  const int64_t opset;
  StringRef getOpType() const;

  //===--------------------------------------------------------------------===//
  // Inputs and outputs
  //===--------------------------------------------------------------------===//

  int64_t getNumInputs() const;
  int64_t getNumOutputs() const;
  bool has(int64_t index) const;
  bool wants(int64_t output) const;

  /// An input of any type, such as a sequence.
  mlir::Value value(int64_t index);
  Array input(int64_t index);
  Array input(int64_t index, int64_t rank);
  Array inputOfRankAtLeast(int64_t index, int64_t rank);
  Array floats(int64_t index);
  llvm::SmallVector<Array> inputs(int64_t first = 0);
  /// An input of integers, as i64.
  Array indices(int64_t index);
  /// An input that holds one element, without its axes.
  Array scalar(int64_t index);
  /// An input that sets the op up, and so is not trained unless that is asked.
  Array setting(int64_t index);
  /// A vector of i64, which older opsets keep in `attribute`.
  Array list(int64_t index, StringRef attribute = {});
  /// The scalars of such a list.
  llvm::SmallVector<Array> items(int64_t index, StringRef attribute = {});
  /// The inputs from `first` on, with null for those that are left out.
  Results values(int64_t first = 0) const;
  /// What the file says of an output's shape. That may be stale, so it is only
  /// for a node whose inputs do not tell. An axis of no fixed size is -1.
  Shape getDeclaredShape(int64_t output);

  //===--------------------------------------------------------------------===//
  // Attributes. One without a default is required.
  //===--------------------------------------------------------------------===//

  bool has(StringRef name) const;
  int64_t getInt(StringRef name, std::optional<int64_t> fallback = {}) const;
  bool getFlag(StringRef name, bool fallback = false) const;
  double getFloat(StringRef name, std::optional<double> fallback = {}) const;
  StringRef getString(StringRef name) const;
  /// One of `choices`, the first of which is the default.
  StringRef getChoice(StringRef name, llvm::ArrayRef<StringRef> choices) const;
  /// Lists are empty by default.
  Axes getInts(StringRef name) const;
  llvm::SmallVector<double> getFloats(StringRef name) const;
  llvm::SmallVector<StringRef> getStrings(StringRef name) const;
  mlir::DenseElementsAttr getTensor(StringRef name) const;
  mlir::Type getType(StringRef name, mlir::Type fallback = {}) const;
  /// Whether one of the accessors above has found this attribute.
  bool hasRead(const onnx::AttributeProto &attribute) const {
    return read.contains(&attribute);
  }
  /// The attribute `axis`, counted from the front.
  int64_t getAxis(int64_t rank, std::optional<int64_t> fallback = {}) const;

  //===--------------------------------------------------------------------===//
  // Values at import
  //===--------------------------------------------------------------------===//

  /// The elements of an array of integers, if they are known.
  std::optional<Shape> evaluate(Array integers);
  /// The value of a nonnegative i64 scalar; a new count if it is not known.
  Extent toExtent(Array scalar);
  /// A new count, for a scalar that is too costly to compute at import.
  Extent readExtent(Array scalar);
  /// The elements of a list that cannot be negative.
  Shape getExtents(int64_t index, StringRef attribute = {});
  /// The elements of a list that must be known now; empty if there is none.
  Axes getConstants(int64_t index, StringRef attribute = {});
  /// The elements of an array of any type, if they are known.
  std::optional<llvm::SmallVector<double>> getNumbers(Array array);
  /// The one integer of an input that must be known now.
  int64_t getConstant(int64_t index);
  /// The value that an extent has for the example, if there is one.
  std::optional<int64_t> getExampleValue(Extent extent) const;
  /// The same for one that depends on data, which takes a slow run.
  std::optional<int64_t> measure(Extent extent);
  /// The value of an extent that must be known now.
  int64_t fix(Extent extent, StringRef what);

  //===--------------------------------------------------------------------===//
  // Shapes
  //===--------------------------------------------------------------------===//

  bool areEqual(Extent lhs, Extent rhs) const;
  /// `array`, in the simplest shape that the requirements so far allow.
  Array refine(Array array);
  /// Requires that two extents be equal, and returns what both now are.
  Extent equate(Extent lhs, Extent rhs, StringRef what);
  void requireAtMost(Extent lhs, Extent rhs, StringRef what);
  /// `array`, which is required to have `shape`.
  Array conform(Array array, ShapeRef shape, StringRef what);
  /// The same elements in a shape that is required to have as many.
  Array reshape(Array array, ShapeRef shape);

  /// The shape that NumPy broadcasts two shapes to.
  Shape join(ShapeRef lhs, ShapeRef rhs);
  /// Broadcasts `array` to a shape that `join` gave for it.
  Array stretch(Array array, ShapeRef joined);
  /// Broadcasts `array` to a shape that is required to hold it.
  Array broadcastTo(Array array, ShapeRef shape);
  /// Broadcasts arrays to one shape.
  llvm::SmallVector<Array> broadcast(llvm::ArrayRef<Array> arrays);
  /// The same for two arrays, which must have one element type.
  std::pair<Array, Array> broadcast(Array lhs, Array rhs);

  //===--------------------------------------------------------------------===//
  // One op in terms of another
  //===--------------------------------------------------------------------===//

  /// What a standard op of the newest opset makes of the node's attributes and
  /// of `inputs`, any of which may be null.
  Results importAs(StringRef opType, llvm::ArrayRef<mlir::Value> inputs);

  /// Calls `forward` on copies of `sources`, and gives the gradient by each,
  /// from the `gradients` of its results. Either list may hold nulls.
  Results differentiate(
      llvm::ArrayRef<mlir::Value> sources,
      llvm::ArrayRef<mlir::Value> gradients,
      llvm::function_ref<Results(llvm::ArrayRef<mlir::Value>)> forward);

  //===--------------------------------------------------------------------===//
  // Subgraphs
  //===--------------------------------------------------------------------===//

  const onnx::GraphProto &getGraph(StringRef attribute) const;
  /// The outer value that a subgraph reads under this name, or null.
  mlir::Value lookup(StringRef name) const;

  /// Imports a copy of a subgraph, and returns its outputs.
  Results call(const onnx::GraphProto &graph,
               llvm::ArrayRef<mlir::Value> arguments);
  Results call(StringRef attribute, llvm::ArrayRef<mlir::Value> arguments);
  /// The same for a subgraph that runs whether or not it is due. Unless
  /// `isDue`, it reads zeros, so that it can cause no fault and passes back no
  /// gradient. Gives nothing if some shapes would still make it fail.
  std::optional<Results> callIf(Array isDue, StringRef attribute,
                                llvm::ArrayRef<mlir::Value> arguments);
  /// What `build` gives, or nothing if it refuses. What it has required of
  /// shapes is then forgotten.
  std::optional<Results> attempt(llvm::function_ref<Results()> build);
  /// Whether the module is for a device, which has no loops.
  bool mustUnroll() const;

  /// Calls `build` on stand-ins, of which only the types are known. What it
  /// requires of shapes is then forgotten.
  Trace trace(mlir::TypeRange types,
              llvm::function_ref<Results(llvm::ArrayRef<mlir::Value>)> build);
  /// Whether an output of a subgraph is an input with one more element at its
  /// end, and nothing else reads that sequence.
  bool appendsOnce(StringRef attribute, int64_t input, int64_t output) const;

  //===--------------------------------------------------------------------===//
  // The rest of the model
  //===--------------------------------------------------------------------===//

  /// Keeps the node as it is, with results of these types.
  Results leaveOpaque(StringRef reason, mlir::TypeRange types);

  /// Asks that export write the node itself, not the ops that it became.
  void keepWhole() { whole = true; }
  bool isWhole() const { return whole; }
  /// Notes that a weight which feeds this input is not a parameter.
  void markBuffer(int64_t index);
  /// Likewise, if all its elements are equal. With a fixed batch size,
  /// exporters store the zeros that a model makes for each row.
  void markFiller(int64_t index);
  /// The same for the inputs from `first` on, if a trip changes them. What a
  /// loop hands on as it is may be a weight.
  void markStates(int64_t first, llvm::ArrayRef<mlir::Value> before,
                  llvm::ArrayRef<mlir::Value> after);
  /// Notes the value that a weight which feeds this input has after a step.
  void markUpdate(int64_t index, Array value);
  /// Tells someone who trains the model what this node, among others, does.
  void note(StringRef predicate);
  bool isDropoutForced() const;
  bool isEvaluating() const;
  /// A random stream that nothing else uses.
  int64_t newStream();

  /// A sequence of known length, and the elements of one.
  mlir::Value makeSequence(llvm::ArrayRef<mlir::Value> elements,
                           mlir::Type elementType);
  llvm::SmallVector<mlir::Value> getElements(mlir::Value sequence);
  llvm::SmallVector<mlir::Value> getSequence(int64_t index) {
    return getElements(value(index));
  }
  /// The sequence of the rows of an array, however many they are.
  mlir::Value makeRows(Array array);
  /// The array that an input is such a sequence of, or null.
  Array getRows(int64_t index);

private:
  struct Operand {
    /// For messages.
    StringRef name;
    mlir::Value value;
  };

  const onnx::AttributeProto *find(StringRef name, int type,
                                   bool required) const;
  Extent join(Extent lhs, Extent rhs);
  std::optional<Extent> joinAsInExample(Extent lhs, Extent rhs);

  Importer &importer;
  const onnx::NodeProto &proto;
  const Scope &scope;
  llvm::SmallVector<Operand> operands;
  mutable llvm::SmallPtrSet<const onnx::AttributeProto *, 8> read;
  bool whole = false;
};

/// An axis counted from the front, which may be given from the back.
int64_t normalizeAxis(int64_t axis, int64_t rank);
/// Distinct axes, in the order given.
graph::Axes normalizeAxes(llvm::ArrayRef<int64_t> axes, int64_t rank);

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_NODE_H
