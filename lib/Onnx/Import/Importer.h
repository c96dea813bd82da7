// Turns the graphs of a ModelProto into ops, one node at a time.

#ifndef HEADWATER_LIB_ONNX_IMPORT_IMPORTER_H
#define HEADWATER_LIB_ONNX_IMPORT_IMPORTER_H

#include "Evaluator.h"
#include "Finish.h"
#include "ModelFile.h"
#include "Node.h"
#include "Provenance.h"

#include "headwater/Onnx/Onnx.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringSet.h"

#include <map>

namespace headwater::onnx_import {

/// The names of a graph, or of one call of a function.
struct Scope {
  /// Null for an empty name, and for an argument that a call leaves out.
  mlir::Value lookup(llvm::StringRef name) const;

  const Scope *parent = nullptr;
  llvm::StringMap<mlir::Value> values;
  llvm::StringMap<int64_t> opsets;
  /// What the names of the scope's nodes start with.
  std::string prefix;
  int depth = 0;
  /// Whether a node that cannot be imported leaves the enclosing one opaque.
  bool isPartOfNode = false;
  /// Whether the scope's nodes go by the name of the enclosing one.
  bool isAnonymous = false;
};

struct Rule;

bool isGradientNode(const onnx::NodeProto &node);

/// One attempt at importing a model. What it learns about extents on the way
/// makes the types of a second attempt simpler.
class Importer : mlir::OpBuilder::Listener {
public:
  /// `lifted` names the weights that the file has in subgraphs.
  Importer(ModelFile &file, mlir::MLIRContext &context,
           const ImportOptions &options, const llvm::StringSet<> &lifted);

  /// `known` are equations to require from the start.
  mlir::OwningOpRef<mlir::ModuleOp> run(llvm::ArrayRef<Facts::Equation> known);

  /// The equations between the inputs' extents, and whether any is worth
  /// another attempt.
  std::vector<Facts::Equation> getEquations() const;
  bool hasLearnt() const { return learnt; }

private:
  friend class Node;
  using Nodes = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

  /// How far the import had got at some time.
  struct Mark {
    size_t numOps, numFacts;
    bool learnt;
  };
  Mark getMark() const {
    return {ops.size(), facts.getEquations().size(), learnt};
  }
  /// Forgets what the ops since `mark` require of extents.
  void dropRequirements(const Mark &mark);

  // Arguments.cpp
  mlir::Type getInputType(const onnx::ValueInfoProto &input);
  void addInputs(Scope &scope);
  void addWeights(Scope &scope);
  /// Makes weights of the inputs, and updates of the outputs, that say so.
  void applyDeclaredRoles(graph::Model imported);
  bool isRequested(llvm::StringRef name) const;
  /// Whether the user or a checkpoint says that an initializer is a parameter.
  bool isParameter(llvm::StringRef name) const;
  /// Makes buffers of the weights that turned out not to be parameters.
  /// Whether the exporter may have stored a formula's numbers as initializers.
  /// PyTorch's keep them in nodes, or record which they are, as export does.
  bool isFolded() const;
  void settleRoles();
  /// An initializer that is not a weight.
  mlir::Value importConstant(const onnx::TensorProto &tensor);

  // Importer.cpp
  void notifyOperationInserted(mlir::Operation *op,
                               mlir::OpBuilder::InsertPoint) override;
  /// Verifies and evaluates the ops that were built since the last call.
  Evaluator &catchUp();
  void importNodes(const Nodes &nodes, Scope &scope);
  Results importNode(const onnx::NodeProto &node, const Scope &scope);
  /// Gives a node that repeats an earlier one the counts that it has read.
  Results applyOnce(const onnx::NodeProto &node, const Scope &scope);
  Results applyRule(const onnx::NodeProto &node, const Scope &scope);
  Results callGraph(const onnx::GraphProto &graph, const Scope &outer,
                    llvm::ArrayRef<mlir::Value> arguments);
  Results callFunction(const onnx::FunctionProto &function,
                       const onnx::NodeProto &call, const Scope &caller,
                       Scope scope);
  /// Replaces the result of shape arithmetic by its value.
  mlir::Value fold(mlir::Value value);
  /// Gives `value` the simplest shape that the facts allow.
  graph::Array refine(mlir::Value value);
  void require(graph::Extent lhs, graph::Extent rhs, llvm::StringRef problem);
  graph::Extent newCount(llvm::StringRef hint);
  std::optional<int64_t> getExampleValue(graph::Extent extent) const;
  void setModuleAttributes(mlir::ModuleOp module);

  // Subgraphs.cpp
  /// The value that `value` guards, or else itself.
  mlir::Value unguard(mlir::Value value) const;
  /// Calls `analyze` while subgraphs read their values without guards.
  void withoutGuards(llvm::function_ref<void()> analyze);

  // Gradient.cpp
  Results importGradient(const onnx::NodeProto &node, const Scope &scope);
  void finishGradients();

  // Notes.cpp
  void noteSharing();
  void noteProvenance();
  void noteMerged();
  void noteScalars();
  void noteRoundNumbers();
  mlir::ArrayAttr formatNotes();

  // Schemas.cpp
  static void checkAttributesAreKnown(const onnx::NodeProto &node,
                                      const Scope &scope, const Rule &rule,
                                      const Node &view);
  Results expand(const onnx::NodeProto &node, const Scope &scope);
  Results importOpaque(const onnx::NodeProto &node, const Scope &scope,
                       llvm::StringRef reason, mlir::TypeRange known = {});
  std::vector<onnx::TypeProto> inferTypes(const onnx::NodeProto &node,
                                          const Scope &scope);
  onnx::TypeProto toProto(mlir::Type type);
  mlir::Type fromProto(const onnx::TypeProto &type, llvm::StringRef name);
  std::string serialize(onnx::NodeProto node);

  ModelFile &file;
  const onnx::ModelProto &model;
  const ImportOptions &options;
  const llvm::StringSet<> &lifted;
  const Provenance provenance{model.graph()};
  std::vector<std::string> guessedBuffers;
  mlir::OwningOpRef<mlir::ModuleOp> module;
  graph::GraphBuilder b;
  Facts facts;
  Evaluator evaluator{facts};

  llvm::StringMap<const onnx::FunctionProto *> functions;
  llvm::StringMap<const onnx::TypeProto *> declaredTypes;
  /// Of the main graph, and of the local functions that were inlined.
  llvm::StringMap<int64_t> opsets;
  /// The extents that ONNX types refer to by name.
  llvm::StringMap<graph::Extent> namedExtents;
  /// The value of each symbol in the example.
  llvm::StringMap<int64_t> exampleSizes;
  llvm::SmallVector<llvm::StringRef> inlinedInitializers;
  llvm::StringMap<const onnx::TensorProto *> storedWeights;
  /// The weights that are no parameters, and those that are none if they are
  /// one number over and over.
  llvm::DenseSet<mlir::Value> buffers, fillers;
  /// The value that each of these stands for, in a subgraph that may not be
  /// due.
  llvm::MapVector<mlir::Value, mlir::Value> unguarded;
  /// Null for a weight that several nodes would update.
  llvm::MapVector<mlir::BlockArgument, mlir::Value> updates;
  /// The nodes or weights that each note is about. A note may end in a remedy,
  /// after a semicolon.
  std::map<std::string, std::vector<std::string>> notes;
  std::vector<WholeNode> wholeNodes;
  /// The results of nodes that read counts, by their type and inputs.
  std::map<std::pair<std::string, std::vector<const void *>>, Results> counted;
  /// Ops that stand for the gradients of their last operand by the others.
  std::vector<mlir::Operation *> pendingGradients;
  /// The count of Gradient nodes that are being imported.
  int gradientDepth = 0;

  /// Every op in the order of creation; none is erased before the end, since
  /// the evaluator refers to them.
  std::vector<mlir::Operation *> ops;
  size_t numEvaluated = 0;
  /// The name of the node that is being imported, and its type.
  std::string nodeName, nodeType;
  int64_t numNodes = 0, numCounts = 0, numStreams = 0;
  bool learnt = false;
};

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_IMPORTER_H
