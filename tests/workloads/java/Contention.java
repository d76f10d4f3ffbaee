import java.util.concurrent.Semaphore;
import java.util.concurrent.locks.LockSupport;
import java.util.concurrent.locks.ReentrantLock;

/** One thread holds a monitor, then a ReentrantLock, while the main thread waits for it. */
public class Contention {
    static final int ROUNDS = 40;
    static final long HOLD_NANOS = 10_000_000;
    static final Object monitor = new Object();
    static final ReentrantLock lock = new ReentrantLock();
    static final Semaphore isHeld = new Semaphore(0), isFree = new Semaphore(0);
    static int acquisitionCount;

    static void holdMonitor() {
        synchronized (monitor) {
            isHeld.release();
            LockSupport.parkNanos(HOLD_NANOS);
        }
    }

    static void acquireMonitor() {
        synchronized (monitor) {
            acquisitionCount++;
        }
    }

    static void holdLock() {
        lock.lock();
        isHeld.release();
        LockSupport.parkNanos(HOLD_NANOS);
        lock.unlock();
    }

    static void acquireLock() {
        lock.lock();
        acquisitionCount++;
        lock.unlock();
    }

    static void runHolder() {
        for (int round = 0; round < 2 * ROUNDS; round++) {
            if (round < ROUNDS) holdMonitor();
            else holdLock();
            isFree.acquireUninterruptibly();
        }
    }

    public static void main(String[] arguments) {
        new Thread(Contention::runHolder, "holder").start();
        for (int round = 0; round < 2 * ROUNDS; round++) {
            isHeld.acquireUninterruptibly();
            if (round < ROUNDS) acquireMonitor();
            else acquireLock();
            isFree.release();
        }
    }
}
