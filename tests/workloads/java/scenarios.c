// The native methods of Scenarios, Oracle and Churn.
#include <jvmti.h>
#include <time.h>

#define NO_IPA __attribute__((noipa))

static volatile long sink;

JNIEXPORT jlong Java_Oracle_getCpuMillis(JNIEnv *env, jclass class)
{
	struct timespec now;
	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static NO_IPA void native_spin(void)
{
	for (int i = 0; i < 3000; i++)
		sink++;
}

static NO_IPA void native_middle(JNIEnv *env, jclass class, jint depth)
{
	native_spin();
	jmethodID callback = (*env)->GetStaticMethodID(env, class, "callBack", "(I)V");
	(*env)->CallStaticVoidMethod(env, class, callback, depth);
	sink++;
}

JNIEXPORT void Java_Scenarios_callNative(JNIEnv *env, jclass class, jint depth)
{
	native_middle(env, class, depth);
	sink++;
}

// No JIT compiler inlines a native method, so the caller keeps a physical frame.
JNIEXPORT jlong Java_Scenarios_invalidateCaller(JNIEnv *env, jclass class, jboolean last)
{
	if (last)
		(*env)->CallStaticVoidMethod(
			env, class, (*env)->GetStaticMethodID(env, class, "loadLate", "()V"));
	return 0;
}

JNIEXPORT void Java_Churn_replace(JNIEnv *env, jclass class, jclass old, jbyteArray bytes)
{
	static jvmtiEnv *jvmti;
	if (!jvmti) {
		JavaVM *vm;
		(*env)->GetJavaVM(env, &vm);
		(*vm)->GetEnv(vm, (void **)&jvmti, JVMTI_VERSION_1_2);
		(*jvmti)->AddCapabilities(jvmti, &(jvmtiCapabilities){ .can_redefine_classes = 1 });
	}
	jbyte *code = (*env)->GetByteArrayElements(env, bytes, NULL);
	jvmtiClassDefinition definition = { old, (*env)->GetArrayLength(env, bytes), (void *)code };
	if ((*jvmti)->RedefineClasses(jvmti, 1, &definition))
		(*env)->FatalError(env, "cannot redefine the class");
	(*env)->ReleaseByteArrayElements(env, bytes, code, JNI_ABORT);
}
