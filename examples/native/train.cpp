// Train for one epoch on ExecuTorch's plain Module, save the state, and predict.
// usage: train-cpp FOLDER, which `python examples/standalone.py FOLDER --backend executorch` wrote.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <vector>

using executorch::aten::ScalarType;
using executorch::extension::from_blob;
using executorch::extension::Module;
using executorch::runtime::EValue;
namespace fs = std::filesystem;

constexpr int kBatch = 32, kSide = 8, kPixels = kSide * kSide, kClasses = 10;

template <typename T>
std::vector<T> read_array(const char* path) {
  std::vector<T> data(fs::file_size(path) / sizeof(T));
  std::ifstream file(path, std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(data.data()), data.size() * sizeof(T)))
    throw std::runtime_error(std::string("cannot read ") + path);
  return data;
}

struct Examples {
  std::vector<float> images;
  std::vector<int64_t> labels;
  int count() const { return std::min(images.size() / kPixels, labels.size()); }
};

// Whenever the process is killed, the file holds the old state or the new one.
void save(const std::vector<float>& state) {
  FILE* file = fopen("saved.tmp", "wb");
  if (!file || fwrite(state.data(), sizeof(float), state.size(), file) != state.size() ||
      fflush(file) || fsync(fileno(file)) || fclose(file))
    throw std::runtime_error("cannot write saved.tmp");
  fs::rename("saved.tmp", "saved.bin");
}

Module open_model(const char* path) {
  std::vector<std::string> frozen;  // a model that trains every weight has none
  if (fs::exists("model/weights.ptd")) frozen.push_back("model/weights.ptd");
  return Module(path, frozen, Module::LoadMode::Mmap);
}

// The outputs are valid until the model's next run.
std::vector<EValue> run(Module& model, const std::vector<EValue>& inputs) {
  auto outputs = model.forward(inputs);
  if (!outputs.ok())
    throw std::runtime_error("the model did not load, or refused the state or the batch: error " +
                             std::to_string(static_cast<int>(outputs.error())));
  return *outputs;
}

const float* floats(const EValue& value) { return value.toTensor().const_data_ptr<float>(); }

int main(int argc, char** argv) try {
  if (argc != 2) return fprintf(stderr, "usage: %s FOLDER\n", argv[0]), 2;
  fs::current_path(argv[1]);
  Module train = open_model("model/train.pte"), predict = open_model("model/predict.pte");
  auto state = read_array<float>(fs::exists("saved.bin") ? "saved.bin" : "model/state.bin");
  auto state_tensor = from_blob(state.data(), {static_cast<int>(state.size())});
  float rate = 3e-3f;

  Examples data{read_array<float>("train_images.bin"), read_array<int64_t>("train_labels.bin")};
  for (int at = 0; at < data.count(); at += kBatch) {
    int rows = std::min(kBatch, data.count() - at);
    auto image = from_blob(&data.images[at * kPixels], {rows, 1, kSide, kSide});
    auto label = from_blob(&data.labels[at], {rows}, ScalarType::Long);
    auto outputs = run(train, {image, label, state_tensor, from_blob(&rate, {1})});
    std::copy_n(floats(outputs.back()), state.size(), state.begin());
    printf("loss %.7g\n", *floats(outputs[0]));
  }
  save(state);

  Examples test{read_array<float>("test_images.bin"), read_array<int64_t>("test_labels.bin")};
  int right = 0;
  for (int at = 0; at < test.count(); at++) {
    auto image = from_blob(&test.images[at * kPixels], {1, 1, kSide, kSide});
    const float* logits = floats(run(predict, {image, state_tensor})[0]);
    right += std::max_element(logits, logits + kClasses) - logits == test.labels[at];
  }
  printf("right %d of %d\n", right, test.count());
} catch (const std::exception& error) {
  fprintf(stderr, "%s\n", error.what());
  return 1;
}
