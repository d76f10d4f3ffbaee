// Consumes CPU time, and prints the VM's stack trace of each distinct call of spin().

import java.util.HashSet;
import java.util.Set;

public class Oracle {
    static volatile long sink;
    private static boolean tracing;
    private static final Set<String> printedTraces = new HashSet<>();

    static native long getCpuMillis();

    public static void spin(long iterations) {
        if (tracing) {
            print(new Throwable().getStackTrace());
        }
        for (long i = 0; i < iterations; i += 1 + (sink & 1)) {
            sink += 2;
        }
    }

    // One line: the thread's name, then "function file line" for each frame, separated by tabs.
    static void print(StackTraceElement[] trace) {
        StringBuilder line = new StringBuilder(Thread.currentThread().getName());
        for (StackTraceElement e : trace) {
            line.append('\t').append(e.getClassName()).append('.').append(e.getMethodName());
            line.append(' ').append(e.getFileName()).append(' ').append(e.getLineNumber());
        }
        if (printedTraces.add(line.append('\n').toString())) {
            System.out.print(line);
        }
    }

    // Round 0 prints the traces. Its duration depends on the CPU, so `millis` starts after it. All
    // rounds share one call site, so that their stacks equal the traces.
    static void repeat(long millis, Runnable scenario) {
        long end = 0;
        for (int round = 0; round == 0 || getCpuMillis() < end; round++) {
            for (int i = 0; i < 8; i++) {
                tracing = round == 0;
                scenario.run();
            }
            if (round == 0) {
                end = getCpuMillis() + millis;
            }
        }
    }

    // Repeats `scenario` for `millis` of CPU time in a new thread, whose `name` identifies its samples.
    static void runInThread(String name, long millis, Runnable scenario) throws InterruptedException {
        Thread thread = new Thread(() -> repeat(millis, scenario), name);
        thread.setUncaughtExceptionHandler((t, e) -> {
            e.printStackTrace();
            System.exit(1);
        });
        thread.start();
        thread.join();
    }
}
