#include "Folder.h"

#include <absl/status/status_macros.h>
#include <fmt/ranges.h>

#include <filesystem>

using namespace headwater;
using namespace headwater::ort;
namespace fs = std::filesystem;

/// With a prefix, if `start` does not end in a slash.
static Folder nameFrom(const std::string &start) {
  return {start + "training_model.onnx", start + "checkpoint",
          start + "eval_model.onnx", start + "optimizer_model.onnx"};
}

Folder Folder::name(const std::string &path) {
  return nameFrom(fs::path(path) / "");
}

absl::StatusOr<Folder> Folder::find(const std::string &path) {
  std::vector<std::string> files;
  std::error_code error;
  for (const fs::directory_entry &entry : fs::directory_iterator(path, error))
    files.push_back(entry.path());
  if (error)
    return absl::NotFoundError(
        fmt::format("{}: cannot list the folder: {}", path, error.message()));
  llvm::sort(files);
  auto findEnding = [&](llvm::StringRef ending) {
    return llvm::filter_to_vector(
        files, [&](llvm::StringRef file) { return file.ends_with(ending); });
  };

  std::string usual = nameFrom("").training;
  auto models = findEnding(usual);
  if (models.size() != 1)
    return absl::NotFoundError(fmt::format(
        "{}: a model is a file, or a folder with one {}; this folder has {}",
        path, usual,
        models.empty() ? "none" : fmt::format("{}", fmt::join(models, ", "))));
  Folder folder =
      nameFrom(models[0].substr(0, models[0].size() - usual.size()));

  // A file that lacks its usual name may be the only one of its kind.
  llvm::erase(files, folder.training);
  if (llvm::is_contained(files, folder.evaluation))
    llvm::erase(files, folder.evaluation);
  else
    folder.evaluation.clear();
  auto settle = [&](std::string &file, llvm::StringRef extension) {
    auto others = findEnding(extension);
    if (!llvm::is_contained(files, file))
      file = others.size() == 1 ? others[0] : "";
  };
  settle(folder.checkpoint, ".ckpt");
  settle(folder.optimizer, ".onnx");
  if (folder.checkpoint.empty())
    return absl::NotFoundError(
        path +
        ": the folder has no file 'checkpoint', which holds the weights");
  return folder;
}

absl::Status headwater::checkWritableFolder(const std::string &folder) {
  std::error_code error;
  if (fs::is_directory(folder, error))
    return checkWritable(Folder::name(folder).checkpoint);
  std::string name = llvm::StringRef(folder).rtrim('/').str();
  if (fs::exists(name, error))
    return absl::InvalidArgumentError(folder + ": it is a file, not a folder");
  return checkWritable(name);
}

absl::Status ort::makeFolder(const std::string &path) {
  std::error_code error;
  fs::create_directory(path, error);
  if (error)
    return absl::InvalidArgumentError(
        fmt::format("{}: cannot make the folder: {}", path, error.message()));
  return absl::OkStatus();
}

absl::Status ort::copyModels(OutputFiles &files, const Folder &source,
                             const std::string &path) {
  ABSL_RETURN_IF_ERROR(makeFolder(path));
  // The names stay, since a model refers to its external data by name.
  for (const std::string &model :
       {source.training, source.evaluation, source.optimizer}) {
    for (const fs::path file : {model, model + ".data"}) {
      if (model.empty() || !fs::exists(file))
        continue;
      ABSL_ASSIGN_OR_RETURN(MappedFile mapped, MappedFile::open(file));
      ABSL_RETURN_IF_ERROR(
          files.add(path / file.filename(), mapped.getBytes()));
    }
  }
  return absl::OkStatus();
}
