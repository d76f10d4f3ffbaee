// The class file template in which Churn replaces names and line numbers.

public class GeneratedClass00 implements Runnable {
    public void run() {
        work00();
    }

    static void work00() { Oracle.spin(50); }
}
