// A CUDA driver that runs nothing. It tracks each thread's contexts, and can report launches.
#include <stdint.h>
#include <stddef.h>

// Tests set these.
int stub_ptx_version = 90;
void (*stub_on_launch)(const void* config, void* function, void** parameters);
// A bit for each device whose primary context was created.
int stub_retained_devices;

// A context's handle is its device's index plus 1.
static _Thread_local intptr_t contexts[8];
static _Thread_local int depth;

int cuLaunchKernelEx(const void* config, void* function, void** parameters, void** extra) {
  if (stub_on_launch) stub_on_launch(config, function, parameters);
  return 0;
}
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  stub_retained_devices |= 1 << device;
  return *context = device + 1, 0;
}
int cuCtxGetCurrent(intptr_t* context) { return *context = contexts[depth], 0; }
int cuCtxSetCurrent(intptr_t context) { return contexts[depth] = context, 0; }
int cuCtxGetDevice(int* device) { return *device = contexts[depth] - 1, contexts[depth] ? 0 : 201; }
int cuCtxPushCurrent_v2(intptr_t context) { return contexts[++depth] = context, 0; }
int cuCtxPopCurrent_v2(intptr_t* context) { return *context = contexts[depth--], 0; }
int cuPointerGetAttribute(uintptr_t* result, int attribute, uintptr_t pointer) {
  return *result = pointer, 0;
}
