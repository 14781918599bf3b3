// Train for one epoch on ONNX Runtime's C API, save the state, and predict.
// usage: train-c FOLDER, which `python examples/standalone.py FOLDER` wrote.

#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { BATCH = 32, SIDE = 8, PIXELS = SIDE * SIDE, CLASSES = 10 };

static const OrtApi *ort;
static OrtMemoryInfo *cpu;

static void fail(const char *what) {
  perror(what);
  exit(1);
}

static void check(OrtStatus *status) {
  if (!status) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

static void *read_array(const char *path, size_t item_size, int64_t *count) {
  FILE *file = fopen(path, "rb");
  if (!file || fseek(file, 0, SEEK_END)) fail(path);
  *count = ftell(file) / item_size;
  rewind(file);
  void *data = malloc(*count * item_size);
  if (!data || fread(data, item_size, *count, file) != (size_t)*count) fail(path);
  fclose(file);
  return data;
}

// Returns how many examples both files hold.
static int64_t read_examples(const char *image_path, float **images, const char *label_path,
                             int64_t **labels) {
  int64_t image_count, label_count;
  *images = read_array(image_path, PIXELS * sizeof(float), &image_count);
  *labels = read_array(label_path, sizeof(int64_t), &label_count);
  return image_count < label_count ? image_count : label_count;
}

// Whenever the process is killed, the file holds the old state or the new one.
static void save(const float *state, int64_t length) {
  FILE *file = fopen("saved.tmp", "wb");
  if (!file || fwrite(state, sizeof(float), length, file) != (size_t)length) fail("saved.tmp");
  if (fflush(file) || fsync(fileno(file)) || fclose(file)) fail("saved.tmp");
  if (rename("saved.tmp", "saved.bin")) fail("saved.bin");
}

// A tensor over `data`, which is not copied.
static OrtValue *tensor(void *data, ONNXTensorElementDataType type, const int64_t *shape, int rank) {
  size_t bytes = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 ? sizeof(int64_t) : sizeof(float);
  for (int axis = 0; axis < rank; axis++) bytes *= shape[axis];
  OrtValue *value;
  check(ort->CreateTensorWithDataAsOrtValue(cpu, data, bytes, shape, rank, type, &value));
  return value;
}
#define FLOATS(data, ...) tensor(data, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, __VA_ARGS__)
#define INT64S(data, ...) tensor(data, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, __VA_ARGS__)

// Fills `outputs`, and releases the tensors.
static void run(OrtSession *model, const char **input_names, OrtValue **inputs, int input_count,
                const char **output_names, OrtValue **outputs, int output_count) {
  check(ort->Run(model, NULL, input_names, (const OrtValue *const *)inputs, input_count,
                 output_names, output_count, outputs));
  for (int i = 0; i < input_count; i++) ort->ReleaseValue(inputs[i]);
  for (int i = 0; i < output_count; i++) ort->ReleaseValue(outputs[i]);
}

int main(int argc, char **argv) {
  if (argc != 2) return fprintf(stderr, "usage: %s FOLDER\n", argv[0]), 2;
  if (chdir(argv[1])) fail(argv[1]);

  setenv("ORT_DISABLE_TELEMETRY", "1", 0);
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  if (!ort) return 1;  // the library is older than its header, and has said so
  OrtEnv *env;
  OrtSessionOptions *options;
  OrtSession *train, *predict;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "train", &env));
  check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &cpu));
  check(ort->CreateSessionOptions(&options));
  check(ort->CreateSession(env, "model/train.onnx", options, &train));
  check(ort->CreateSession(env, "model/predict.onnx", options, &predict));

  int64_t length, *labels;
  const char *start = access("saved.bin", F_OK) ? "model/state.bin" : "saved.bin";
  float *state = read_array(start, sizeof(float), &length);
  float *next = malloc(length * sizeof(float)), *images, rate = 3e-3f, loss;
  if (!next) fail("the state");

  int64_t count = read_examples("train_images.bin", &images, "train_labels.bin", &labels);
  for (int64_t at = 0; at < count; at += BATCH) {
    int64_t shape[] = {count - at < BATCH ? count - at : BATCH, 1, SIDE, SIDE};
    const char *names[] = {"image", "label", "trainmod_state", "trainmod_lr"};
    OrtValue *inputs[] = {FLOATS(images + at * PIXELS, shape, 4), INT64S(labels + at, shape, 1),
                          FLOATS(state, &length, 1), FLOATS(&rate, (int64_t[]){1}, 1)};
    OrtValue *outputs[] = {FLOATS(&loss, NULL, 0), FLOATS(next, &length, 1)};
    run(train, names, inputs, 4, (const char *[]){"loss", "trainmod_next_state"}, outputs, 2);
    float *old = state;
    state = next, next = old;
    printf("loss %.7g\n", loss);
  }
  save(state, length);
  free(images), free(labels);

  int right = 0;
  count = read_examples("test_images.bin", &images, "test_labels.bin", &labels);
  for (int64_t at = 0; at < count; at++) {
    float logits[CLASSES];
    OrtValue *inputs[] = {FLOATS(images + at * PIXELS, (int64_t[]){1, 1, SIDE, SIDE}, 4),
                          FLOATS(state, &length, 1)};
    OrtValue *output = FLOATS(logits, (int64_t[]){1, CLASSES}, 2);
    run(predict, (const char *[]){"image", "trainmod_state"}, inputs, 2,
        (const char *[]){"logits"}, &output, 1);
    int guess = 0;
    for (int digit = 1; digit < CLASSES; digit++) guess = logits[digit] > logits[guess] ? digit : guess;
    right += guess == labels[at];
  }
  printf("right %d of %d\n", right, (int)count);

  free(images), free(labels), free(state), free(next);
  ort->ReleaseSession(train), ort->ReleaseSession(predict);
  ort->ReleaseSessionOptions(options), ort->ReleaseMemoryInfo(cpu), ort->ReleaseEnv(env);
}
