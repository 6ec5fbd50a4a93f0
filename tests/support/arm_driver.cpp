// Usage: arm_driver LIBRARY FUNCTION MEMORY
// Calls the function on the memory that arm.py laid out in a file. It starts with the arguments, and gets the result.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int, char** argv) {
    const auto function = (long (*)(...))dlsym(dlopen(argv[1], RTLD_NOW), argv[2]);
    const int file = open(argv[3], O_RDWR);
    long* const a = (long*)mmap((void*)BASE, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (!function || a != (long*)BASE) return 1;
    a[0] = function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
}
