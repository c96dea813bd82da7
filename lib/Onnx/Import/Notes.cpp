// What a file has lost or leaves open, for someone who is about to train it.
// Import rules and the choice of roles add notes of their own.

#include "Importer.h"
#include "Sharing.h"
#include "Structure.h"

#include "headwater/Interpreter/Elements.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::onnx_import;

void Importer::noteSharing() {
  std::vector<Twin> copies = findCopies(file, b.getContext());
  llvm::erase_if(copies,
                 [&](const Twin &copy) { return lifted.contains(copy.name); });
  for (const Twin &copy : copies) {
    std::string other = "another, or its transpose";
    if (copies.size() == 1)
      other = (copy.isTransposed ? "the transpose of '" : "'") + copy.original +
              "'";
    notes["A weight equals " + other +
          ", but is trained apart; --tie '*' makes them one"]
        .push_back(copy.name);
  }
  for (const std::string &name : provenance.split)
    if (llvm::none_of(copies, [&](const Twin &copy) {
          return copy.name == name || copy.original == name;
        }))
      notes["An initializer was folded from a parameter that stands elsewhere "
            "too, and no longer follows it; export with optimize=False to "
            "train it as PyTorch does"]
          .push_back(name);
  if (!options.sharing.tie.empty())
    return;
  for (const Twin &alias : findAliases(model.graph()))
    notes["An Identity node stands for a weight, which trains as one with the "
          "weight that it reads; --untie '*' parts them"]
        .push_back(alias.name);
}

void Importer::noteProvenance() {
  if (!provenance.lost.empty() && options.sharing.untie.empty())
    notes["The exporter has merged a parameter with an equal value, or folded "
          "it away; export with optimize=False to train it as PyTorch does"] =
        provenance.lost;
  if (!provenance.mixed.empty())
    notes["An initializer was folded from several weights, and trains as one; "
          "export with optimize=False to train them as PyTorch does"] =
        provenance.mixed;
}

/// Some exporters store the equal norms and biases of a new model once, and
/// leave no sign of it.
void Importer::noteMerged() {
  if (!options.sharing.untie.empty() || !isFolded())
    return;
  llvm::StringSet<> shared = findShared(model.graph());
  for (const Twin &alias : findAliases(model.graph()))
    shared.erase(alias.original);
  for (BlockArgument weight : graph::Model::get(*module).getArguments()) {
    std::string name = graph::getName(weight);
    const onnx::TensorProto *tensor = storedWeights.lookup(name);
    if (tensor && shared.contains(name) &&
        graph::getRole(weight) == graph::Role::Parameter &&
        graph::typeOf(weight).getNumElements() != 1 &&
        getFill(file.view(*tensor, b.getContext())))
      notes["Several nodes read a parameter of equal elements, which may stand "
            "for several; --untie NAME parts it"]
          .push_back(name);
  }
}

static bool isFloatScalar(const onnx::TensorProto &tensor,
                          MLIRContext *context) {
  return tensor.dims().empty() && isa_and_present<FloatType>(getElementType(
                                      tensor.data_type(), context));
}

/// An exporter that keeps its own numbers in Constant nodes had a reason to
/// store one as an initializer. Otherwise only the number can tell.
void Importer::noteScalars() {
  if (!options.weights.empty())
    return;
  bool hasConstants =
      llvm::any_of(model.graph().node(), [&](const onnx::NodeProto &node) {
        const onnx::TensorProto *tensor = getConstantTensor(node);
        return tensor && isFloatScalar(*tensor, b.getContext());
      });
  auto isLearned = [&](const onnx::TensorProto &tensor) {
    return tensor.data_type() == onnx::TensorProto::FLOAT &&
           provenance.isParameter.empty() &&
           looksLearned(readDoubles(file.read(tensor, b.getContext())).front());
  };
  for (const onnx::TensorProto &tensor : model.graph().initializer())
    if (isFloatScalar(tensor, b.getContext()) &&
        !storedWeights.contains(tensor.name()) &&
        !provenance.isParameter.contains(tensor.name()) &&
        (hasConstants || isLearned(tensor)))
      notes["A scalar initializer is taken for a constant; --parameter NAME "
            "trains it"]
          .push_back(tensor.name());
}

/// A new model's gate or temperature looks the same as such a constant. A
/// bias of zero is too common to mention.
void Importer::noteRoundNumbers() {
  if (!options.weights.empty())
    return;
  llvm::StringSet<> operands =
      findOperands(model.graph(), {"Add", "Div", "Max", "Min", "Mul", "Sub"});
  for (BlockArgument weight : graph::Model::get(*module).getArguments()) {
    std::string name = graph::getName(weight);
    const onnx::TensorProto *tensor = storedWeights.lookup(name);
    if (tensor && graph::getRole(weight) == graph::Role::Parameter &&
        operands.contains(name) && !isParameter(name) &&
        !provenance.isParameter.contains(name) &&
        holdsRoundNumber(file, *tensor, b.getContext()) &&
        readDoubles(file.read(*tensor, b.getContext())).front() != 0)
      notes["A parameter is one round number, which may belong to a formula; "
            "--freeze NAME keeps it"]
          .push_back(name);
  }
}

ArrayAttr Importer::formatNotes() {
  SmallVector<Attribute> texts;
  for (const auto &[text, names] : notes) {
    auto [fact, remedy] = StringRef(text).rsplit("; ");
    std::string more = " and " + std::to_string(names.size() - 1) + " more";
    texts.push_back(b.getStringAttr(llvm::formatv(
        "{0} ('{1}'{2}){3}{4}", fact, names.front(),
        names.size() > 1 ? more : "", remedy.empty() ? "" : "; ", remedy)));
  }
  return b.getArrayAttr(texts);
}
