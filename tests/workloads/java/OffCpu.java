// Threads that block repeatedly, each on another primitive, below many JDK methods. Each prints its
// stack trace, and an empty line follows the last one.

import java.util.HashMap;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.FutureTask;
import java.util.concurrent.Semaphore;
import java.util.concurrent.locks.LockSupport;
import java.util.regex.Pattern;
import java.util.stream.Stream;

public class OffCpu {
    interface Blocker {
        void block(long millis) throws InterruptedException;
    }

    static final long FOREVER = 1000000;
    static final Object contendedLock = new Object(), monitor = new Object();
    static final Semaphore tracePrinted = new Semaphore(0);

    static void waitOnMonitor(long millis) throws InterruptedException {
        synchronized (monitor) {
            monitor.wait(millis);
        }
    }

    static void acquireLock(long millis) {
        synchronized (contendedLock) {
            Oracle.sink++;
        }
    }

    static void pause(Blocker blocker, long millis) {
        try {
            Oracle.print(new Throwable().getStackTrace());
            tracePrinted.release();
            while (true) {
                blocker.block(millis);
            }
        } catch (InterruptedException e) {
            throw new IllegalStateException(e);
        }
    }

    static void recurse(int depth, Runnable leaf) {
        if (depth == 0) {
            leaf.run();
        } else {
            recurse(depth - 1, leaf);
        }
    }

    static String callThroughLibraries(Runnable leaf) {
        Runnable task = () -> new FutureTask<>(() -> recurse(100, leaf), null).run();
        Runnable future = () -> CompletableFuture.completedFuture(0).thenRun(task);
        Runnable map = () -> new HashMap<>().computeIfAbsent(0, key -> {
            Optional.of(future).ifPresent(Runnable::run);
            return key;
        });
        return Pattern.compile("a").matcher("a").replaceAll(match -> {
            Stream.of(List.of(map)).flatMap(List::stream).sorted().peek(Runnable::run).toArray();
            return "";
        });
    }

    static void start(String name, Blocker blocker, long millis) throws InterruptedException {
        new Thread(() -> callThroughLibraries(() -> pause(blocker, millis)), name).start();
        tracePrinted.acquire();
    }

    // Arguments: the warm-up iterations, which get the callers compiled, and the milliseconds to block.
    public static void main(String[] args) throws InterruptedException {
        for (int i = Integer.parseInt(args[0]); i > 0; i--) {
            callThroughLibraries(() -> {});
        }
        long millis = Long.parseLong(args[1]);
        start("sleep", Thread::sleep, millis);
        start("monitor", OffCpu::waitOnMonitor, millis);
        start("park", time -> LockSupport.parkNanos(1000000 * time), millis);
        synchronized (contendedLock) {
            start("lock", OffCpu::acquireLock, FOREVER);
            System.out.println();
            Thread.sleep(FOREVER);
        }
    }
}
