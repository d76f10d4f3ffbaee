import com.sun.management.ThreadMXBean;
import java.lang.management.ManagementFactory;
import java.util.function.IntSupplier;

// Allocates objects of several classes, and prints the JVM's own count of each method's bytes.
public class Allocations {
    static final int MIB = 1 << 20;
    static volatile Object sink;

    static final class Order {
        long a, b, c, d, e, f, g, h, i, j, k, l, m, n;
    }

    static void allocateInstances() {
        for (int i = 0; i < 256 * MIB / 128; i++)
            sink = new Order();
    }

    static void allocateArrays() {
        for (int i = 0; i < 256 * MIB / 1024; i++)
            sink = new String[252];
    }

    // Each array is larger than a TLAB.
    static void allocateLargeArrays() {
        for (int i = 0; i < 64; i++)
            sink = new long[4 * MIB / 8];
    }

    static void allocateLambdas() {
        for (int i = 0; i < MIB; i++) {
            int captured = i;
            sink = (IntSupplier) () -> captured;
        }
    }

    static void measure(String name, Runnable allocate) {
        ThreadMXBean threads = (ThreadMXBean) ManagementFactory.getThreadMXBean();
        long thread = Thread.currentThread().getId();
        long before = threads.getThreadAllocatedBytes(thread);
        allocate.run();
        System.out.println(name + " " + (threads.getThreadAllocatedBytes(thread) - before));
    }

    public static void main(String[] arguments) {
        measure("Allocations.allocateLargeArrays", Allocations::allocateLargeArrays);
        measure("Allocations.allocateInstances", Allocations::allocateInstances);
        measure("Allocations.allocateArrays", Allocations::allocateArrays);
        allocateLambdas();
    }
}
